"""Models that we have no code for. They run through their own processor and public call."""
