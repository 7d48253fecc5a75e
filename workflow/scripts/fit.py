from featshard.workflow import steps

steps.fit(snakemake)
