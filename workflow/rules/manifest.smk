# A source that nothing has to make first is planned while the DAG is built, and this job is then done already.


checkpoint manifest:
    """Reads a source, gives each item a shard, and plans the jobs for what is stale in its store."""
    input:
        ask.source_inputs,
    output:
        f"{SOURCE}/manifest.done",
    log:
        f"{SOURCE}/manifest.log",
    localrule: ask.on_submitting_host
    resources:
        **ask.resources("manifest"),
    conda:
        ask.planning_environment
    script:
        "../scripts/manifest.py"


checkpoint replan:
    """Plans a source again, once the work that its plan had to wait for has ended."""
    input:
        ask.awaited,
    output:
        f"{SOURCE}/replan/{{round}}.done",
    log:
        f"{SOURCE}/replan/{{round}}.log",
    localrule: ask.on_submitting_host
    resources:
        **ask.resources("replan"),
    conda:
        ask.planning_environment
    script:
        "../scripts/manifest.py"
