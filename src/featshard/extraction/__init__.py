"""The job: decodes the items of its shards, computes their features, and writes the tars."""
