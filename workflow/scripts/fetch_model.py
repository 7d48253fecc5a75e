from featshard.workflow import steps

steps.fetch_model(snakemake)
