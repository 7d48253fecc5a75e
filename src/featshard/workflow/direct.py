"""The workflow's steps in one process, without Snakemake: for benchmarks on bare machines, and tests."""

from featshard import extract
from featshard.config import Config
from featshard.engine import Engine
from featshard.workflow import steps
from featshard.workflow.lifecycle import Lifecycle
from featshard.workflow.orders import Machine


def build(config: Config, threads: int = 1) -> None:
    """Bring the stores up to date. The first failure is raised."""
    life = Lifecycle(config, Machine(cluster=False, cores=threads), dry=False)
    try:
        plan, run = life.start()
        life.prepare(run)
        for source in plan.sources:
            steps.store_manifest(run, source.name)
            for name, jobs in run.orders.sources[source.name].jobs.items():
                feature = run.features[name]
                if any(job.rule != "repack" for job in jobs.values()):
                    steps.fetch(run, name)
                on_gpu = any(job.rule == "extract_gpu" for job in jobs.values())
                engine = Engine(feature, "cuda" if on_gpu else "cpu", threads)
                for job in jobs.values():
                    for shard in job.shards:
                        made = extract.make_tar(
                            run.target(source.name, feature),
                            shard,
                            None if job.rule == "repack" else engine,
                            afresh=shard in job.afresh,
                        )
                        run.note_done(source.name, name, shard, made)
            if source.will_publish:
                steps.publish_store(run, source.name, steps.audit_source(run, source.name))
    finally:
        life.finish()
