# A job's output is only a receipt: Snakemake deletes outputs before a job and after its failure.
# The job itself validates each tar and renames it into place.


rule extract:
    """Computes a shard's stale features on CPU. The job is named for the first of them."""
    input:
        ask.job_inputs,
    output:
        f"{SOURCE}/extract/{{feature}}/{{job}}.done",
    log:
        f"{SOURCE}/extract/{{feature}}/{{job}}.log",
    threads: ask.job_threads
    resources:
        **ask.resources("extract"),
    conda:
        ask.job_environment
    script:
        "../scripts/extract.py"


use rule extract as extract_gpu with:
    output:
        f"{SOURCE}/extract_gpu/{{feature}}/{{job}}.done",
    log:
        f"{SOURCE}/extract_gpu/{{feature}}/{{job}}.log",
    resources:
        **ask.resources("extract_gpu"),


# Rewrites tars whose arrays all exist, in their own tar or another.
use rule extract as repack with:
    output:
        f"{SOURCE}/repack/{{feature}}/{{job}}.done",
    log:
        f"{SOURCE}/repack/{{feature}}/{{job}}.log",
    resources:
        **ask.resources("repack"),


# Decodes audio that has moved or was touched, and looks for arrays of the same content. It runs no extractor.
use rule extract as compare with:
    output:
        f"{SOURCE}/compare/{{feature}}/{{job}}.done",
    log:
        f"{SOURCE}/compare/{{feature}}/{{job}}.log",
    resources:
        **ask.resources("compare"),


rule compared:
    """Stands for all jobs that tell whether a source's audio is still the same."""
    input:
        ask.comparison_receipts,
    output:
        touch(f"{SOURCE}/compared.done"),
    localrule: True


rule extracted:
    """Stands for all that `only` selects of a source."""
    input:
        ask.wanted,
    output:
        touch(f"{SOURCE}/extracted.done"),
    localrule: True
