from featshard.workflow import steps

job = snakemake.wildcards
steps.extract(
    job.run,
    job.source,
    job.feature,
    job.job,
    threads=snakemake.threads,
    receipt=snakemake.output[0],
    log_file=snakemake.log[0],
)
