"""Validates the tars of a source, publishes them as a store, and frees those that it replaced."""
