"""Text made ready for training, with no network."""
