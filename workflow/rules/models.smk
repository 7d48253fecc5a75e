rule fetch_model:
    """Downloads a pinned model on the submitting host, because compute nodes are often offline."""
    input:
        f"{SOURCE}/manifest.done",
    output:
        f"{SOURCE}/models/{{feature}}.done",
    log:
        f"{SOURCE}/models/{{feature}}.log",
    localrule: True
    conda:
        "../../envs/models.yaml"
    script:
        "../scripts/fetch_model.py"


rule probe:
    """Runs a model that featshard has no code for, to learn its frames and how it may be batched."""
    input:
        f"{SOURCE}/models/{{feature}}.done",
    output:
        f"{SOURCE}/probe/{{feature}}.done",
    log:
        f"{SOURCE}/probe/{{feature}}.log",
    threads: 4
    resources:
        **ask.resources("probe"),
    conda:
        "../../envs/models.yaml"
    script:
        "../scripts/probe.py"
