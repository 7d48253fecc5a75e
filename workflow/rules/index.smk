rule index:
    """Publishes the validated tars as a store."""
    input:
        f"{SOURCE}/validate.json",
    output:
        f"{SOURCE}/index.done",
    log:
        f"{SOURCE}/index.log",
    localrule: True
    conda:
        "../../envs/base.yaml"
    script:
        "../scripts/index.py"


rule stores:
    """For workflows that import this one: its output is new whenever a store has changed."""
    input:
        session.targets,
    output:
        touch(session.marker),
    localrule: True
