"""All that a user's class can see: its options, its own code and its data files. See docs/extractors.md."""
