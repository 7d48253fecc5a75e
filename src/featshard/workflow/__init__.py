"""What the Snakemake rules call. Nothing outside this package knows of Snakemake."""
