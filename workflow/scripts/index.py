from featshard.workflow import steps

steps.index(snakemake)
