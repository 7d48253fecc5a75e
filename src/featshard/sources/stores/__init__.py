"""Sources that are made from stores: from other sources of the config, or from stores on disk."""
