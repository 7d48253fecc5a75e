rule validate:
    """Checks that all tars of a source are current, reread and in step."""
    input:
        ask.validation_inputs,
    output:
        f"{SOURCE}/validate.json",
    log:
        f"{SOURCE}/validate.log",
    localrule: ask.on_submitting_host
    resources:
        **ask.resources("validate"),
    conda:
        "../../envs/base.yaml"
    script:
        "../scripts/validate.py"
