"""Compares a config with its stores, and turns what is stale into jobs."""
