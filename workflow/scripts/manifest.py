from featshard.workflow import steps

steps.plan(snakemake)
