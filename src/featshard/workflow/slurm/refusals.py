"""Reads why Slurm will not take or start a job, and names the setting to change."""

import re

from featshard.workflow.submissions import Job

# sbatch's errors that pass with time.
QUEUE_IS_FULL = re.compile(r"MaxSubmitJob|GrpSubmitJob")
IS_BUSY = re.compile(r"timed out|temporarily unable|temporarily unavailable|Unable to contact", re.IGNORECASE)
# From "JOB REASON CODES" in squeue's manual. By default Slurm accepts such a job, and it waits for ever.
NEVER_STARTS = re.compile(
    r"Partition(TimeLimit|Config)|Invalid(Account|QOS)|(Account|QOS)NotAllowed|MaxMemPerLimit"
    r"|(QOS|Assoc)Max\w+Per(Job|Node)\w*|QOSMin\w+"
)
NEEDS_A_PERSON = re.compile(r"[Hh]eld|Partition(Down|Inactive|NodeLimit)|BadConstraints")

_SETTINGS = {
    r"mem": ["mem_mb", "mem_mb_per_cpu"],
    r"time ?limit|wall": ["runtime"],
    r"account": ["slurm_account"],
    r"partition": ["slurm_partition"],
    r"gres|gpu": ["gpu_model", "gres"],
    r"qos": ["qos"],
    r"feature|constraint": ["constraint"],
    r"cpu|processors": ["threads"],
    r"unrecognized option|invalid option": ["slurm_extra"],
}
_OF_A_NODE = ["slurm_partition", "threads", "mem_mb", "gpu_model", "gres", "constraint"]


def slurms_words(message: str) -> str:
    """Take them out of the plugin's message, which goes on with the whole command and script."""
    quoted = re.search(r"The error message was '(.*?)'\.\n +sbatch call", message, re.DOTALL)
    return quoted[1] if quoted else message.removeprefix("Job submission failed with exception: ")


def describe(name: str, job: Job, words: str) -> str:
    said = "\n".join(f"  {line}" for line in words.strip().splitlines())
    return f"Slurm does not take the job {name}, so the run has stopped:\n{said}\n{_advice(job, words)}"


def _advice(job: Job, words: str) -> str:
    if "not found" in words and "sbatch: error" not in words:
        return "This host has no `sbatch`. Run on a login node, or leave out `--profile slurm`."
    if QUEUE_IS_FULL.search(words):
        return "Your other jobs fill your share of the queue. Run again when some have ended."
    if IS_BUSY.search(words):
        return "Run again when Slurm answers. Finished shards are kept."
    values = dict(job.resources.items()) | {"threads": job.threads}
    named = [keys for pattern, keys in _SETTINGS.items() if re.search(pattern, words, re.IGNORECASE)]
    if not named or "PartitionConfig" in words:
        named = [_OF_A_NODE]
    keys = [key for keys in named for key in ([key for key in keys if key in values] or keys[:1])]
    settings = ", ".join(f"`{key}` (now {values.get(key, 'not set')})" for key in keys)
    return f"In the profile's config.yaml, check these for the rule {job.rule.name}: {settings}."
