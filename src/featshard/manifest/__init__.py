"""Reads a source once: checks its items, and gives each a shard."""
