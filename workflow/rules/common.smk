from snakemake.utils import min_version

min_version("9.27")  # first: an older one would fail on the import

from featshard.workflow.rules import NAME, SOURCE, Rules, needs_example_config

if needs_example_config(workflow, config):

    configfile: "config/config.yaml"


ask = Rules(workflow, config, checkpoints)


wildcard_constraints:
    run="[0-9a-z]+",
    source=NAME,
    feature=NAME,
    job="[0-9]+c?",
    round="[0-9]+",


onstart:
    ask.started()


onsuccess:
    ask.ended()


onerror:
    ask.ended()
