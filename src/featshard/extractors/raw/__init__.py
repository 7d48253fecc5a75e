"""Extractors that prepare raw recordings: speech detection, transcripts, word times and quality."""
