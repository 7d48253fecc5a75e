rule manifest:
    """Records a source's items and their shards in its store."""
    output:
        f"{SOURCE}/manifest.done",
    log:
        f"{SOURCE}/manifest.log",
    localrule: True
    conda:
        "../../envs/base.yaml"
    script:
        "../scripts/manifest.py"
