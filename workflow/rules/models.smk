rule fetch_model:
    """Downloads a pinned model on the submitting host, because compute nodes are often offline."""
    output:
        f"{MODEL}.done",
    log:
        f"{MODEL}.log",
    localrule: True
    conda:
        "../../envs/models.yaml"
    script:
        "../scripts/fetch_model.py"
