from featshard.workflow import steps

job = snakemake.wildcards
steps.manifest(job.run, job.source, receipt=snakemake.output[0], log_file=snakemake.log[0])
