from featshard.workflow import steps

steps.validate(snakemake)
