from featshard.workflow import steps

job = snakemake.wildcards
steps.fetch_model(job.run, job.feature, receipt=snakemake.output[0], log_file=snakemake.log[0])
