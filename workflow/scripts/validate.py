from featshard.workflow import steps

job = snakemake.wildcards
steps.validate(job.run, job.source, receipt=snakemake.output[0], log_file=snakemake.log[0])
