"""Ways to look at a finished store: a summary, plots and a report."""
