"""featshard: manifest -> one job per feature and shard -> validate -> index."""


include: "workflow/rules/common.smk"
include: "workflow/rules/manifest.smk"
include: "workflow/rules/models.smk"
include: "workflow/rules/extract.smk"
include: "workflow/rules/validate.smk"
include: "workflow/rules/index.smk"


rule all:
    """Plans the run: asks for the receipts of what is stale in the stores."""
    input:
        session.targets,
    default_target: True
    localrule: True
