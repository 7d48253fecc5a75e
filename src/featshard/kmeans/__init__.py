"""Learns the centroids of `kmeans` features, and remembers which ones an output has."""
