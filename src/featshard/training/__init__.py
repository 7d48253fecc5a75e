"""Batches for training. Their order is a pure function; only `loader` and `workers` import torch."""
