# `snakemake --profile slurm`. Your cluster's account, partitions, memory and time are set here.

default-resources:
  # slurm_account: my-account   # without it, the plugin guesses from your earlier jobs
  # slurm_partition: cpu        # for CPU jobs; without it, the cluster's default
  mem_mb: 8000 * attempt        # each retry asks for more
  runtime: 60 * attempt         # minutes

set-resources:
  extract_gpu:
    slurm_partition: gpu
    # gpu_model: h100
    mem_mb: 24000 * attempt
    runtime: 30 * attempt

set-threads:
  extract: 4
  extract_gpu: 8

executor: slurm
jobs: 200                       # in the queue at one time; keep it under your site's limit
retries: 2
max-jobs-per-timespan: 20/5s
seconds-between-status-checks: 10
slurm-init-seconds-before-status-checks: 10
slurm-pass-command-as-script: true   # keeps paths out of sbatch's own command line
latency-wait: 60                # network file systems show new files late
local-cores: 2                  # for the manifest, validation and index on the submitting host
