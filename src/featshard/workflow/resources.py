"""What a rule asks a cluster for where the profile is silent. Snakemake's own guess is 1 GB for any job."""

from typing import Any

from featshard.workflow import internals

_ON_CPU, _ON_GPU = {"mem_mb": 8000, "runtime": 60}, {"mem_mb": 24000, "runtime": 30}
_LIKE = {
    "fit": "extract",
    "fit_gpu": "extract_gpu",
    "probe": "extract",
}  # they take its partition, memory and time
_SAYS = {"mem_mb": {"mem", "mem_mb", "mem_mib", "mem_mb_per_cpu"}, "runtime": {"runtime"}}


def of_rule(workflow: Any, rule: str) -> dict[str, Any]:
    """A rule's own resources overrule the profile's defaults, so it has only those that the profile lacks."""
    defaults, own = internals.profile_resources(workflow, rule)
    shared = internals.profile_resources(workflow, _LIKE[rule])[1] if rule in _LIKE and not own else {}
    given = {*(defaults or ()), *own, *shared}
    ours = (_ON_GPU if rule.endswith("_gpu") else _ON_CPU) if defaults is not None else {}
    lacking = {name: value for name, value in ours.items() if not given & _SAYS[name]}
    return ({"gpu": 1} if rule.endswith("_gpu") else {}) | lacking | shared
