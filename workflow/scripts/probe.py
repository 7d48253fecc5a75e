from featshard.workflow import steps

steps.probe(snakemake)
