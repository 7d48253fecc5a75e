from featshard.workflow import steps

steps.extract(snakemake)
