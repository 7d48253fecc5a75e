# Snakemake applies this profile to every run of the workflow.
keep-going: true      # one bad shard does not stop the others
drop-metadata: true   # the store decides what reruns; metadata would cost a file per job
scheduler: greedy     # the jobs are alike, and the default solver takes seconds per round
