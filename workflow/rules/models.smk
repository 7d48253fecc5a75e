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
