rule index:
    """Publishes the validated tars as a store."""
    input:
        f"{SOURCE}/validate.json",
    output:
        f"{SOURCE}/index.done",
    log:
        f"{SOURCE}/index.log",
    localrule: ask.on_submitting_host
    resources:
        **ask.resources("index"),
    conda:
        "../../envs/base.yaml"
    script:
        "../scripts/index.py"


rule store:
    """`OUTPUT/SOURCE.done`: the target for one store, and an input for other rules. It is new when the store is."""
    input:
        ask.store_inputs,
    output:
        touch(ask.done),
        touch(ask.done_receipt),
    localrule: True


rule stores:
    """The same for all stores together."""
    input:
        ask.targets,
    output:
        touch(ask.marker),
    localrule: True
