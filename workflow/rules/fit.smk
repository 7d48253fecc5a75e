rule fit:
    """Learns a `kmeans` feature's centroids from a seeded sample of one source."""
    input:
        ask.fit_inputs,
    output:
        f"{SOURCE}/fit/{{feature}}.done",
    log:
        f"{SOURCE}/fit/{{feature}}.log",
    threads: ask.fit_threads
    resources:
        **ask.resources("fit"),
    conda:
        ask.fit_environment
    script:
        "../scripts/fit.py"


use rule fit as fit_gpu with:
    output:
        f"{SOURCE}/fit_gpu/{{feature}}.done",
    log:
        f"{SOURCE}/fit_gpu/{{feature}}.log",
    resources:
        **ask.resources("fit_gpu"),
