from featshard.workflow import steps

job = snakemake.wildcards
steps.index(
    job.run, job.source, validation=snakemake.input[0], receipt=snakemake.output[0], log_file=snakemake.log[0]
)
