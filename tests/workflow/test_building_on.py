"""featshard as a part of a lab's own workflow: corpora that rules make, and stores as targets and inputs."""

import os
import re
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
from helpers import EXAMPLE, ROOT, assert_tidy

import featshard

IMPORT = """
import featshard
configfile: "config.yaml"
module features:
    snakefile: featshard.SNAKEFILE
    config: config
use rule * from features exclude all as featshard_*
"""


def snakemake(folder, *arguments, ok=True, **environment):
    environment["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    done = subprocess.run(
        [sys.executable, "-m", "snakemake", *arguments],
        cwd=folder,
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert (done.returncode == 0) == ok and "Traceback" not in done.stdout, done.stdout
    return done.stdout


def test_the_example_fetches_extracts_and_trains(tmp_path):
    folder = shutil.copytree(ROOT / "example/workflow", tmp_path / "workflow")
    with tarfile.open(tmp_path / "corpus.tgz", "w:gz") as archive:
        archive.add(EXAMPLE, "LibriSpeech/dev")
    url = {"CORPUS_URL": (tmp_path / "corpus.tgz").as_uri()}

    assert "speech: not known yet; it is planned once corpus is made" in snakemake(folder, "-n", **url)
    assert not (folder / "corpus").exists()
    text = snakemake(folder, "--cores", "2", "--keep-going", **url)
    assert "trained on 24 items of 3 speakers" in text
    assert re.search(r"Finished jobid: \d+ \(Rule: train\)", text)  # its own messages are left alone
    assert "Nothing to be done" in snakemake(folder, "--cores", "2", **url)


def test_the_manuals_workflow_trains_again_only_when_the_store_has_changed(project):
    snakefile = (ROOT / "docs/workflows.md").read_text().partition("```snakemake\n")[2].partition("```")[0]
    (project.folder / "Snakefile").write_text(snakefile)
    (project.folder / "train.py").write_text("import featshard; print(len(featshard.open('results/train')))")
    project.config["sources"]["dev"] = "train.jsonl"

    def run():
        project.save().replace(project.folder / "features.yaml")
        return snakemake(project.folder, "--cores", "2")

    for items in (3, 5):
        project.add(items - len(project.rows))
        run()
        assert (project.folder / "train.log").read_text() == f"{items}\n"
    assert not (project.folder / "results/dev/dataset.yaml").exists()  # no rule needs it
    assert "Nothing to be done" in run()  # though the manifest and the config are newer


def test_a_manifest_that_a_rule_writes_again_is_read_after_that_rule(project):
    rule = 'rule listing:\n  input: "draft.jsonl"\n  output: "train.jsonl"\n  shell: "cp {input} {output}"\n'
    (project.folder / "Snakefile").write_text(IMPORT + rule)
    project.add(2).build()
    assert "train: 2 items" in (plan := snakemake(project.folder, "-n", "results/train.done")), plan

    earlier = (project.folder / "train.jsonl").read_text()
    project.add(3).save()
    (project.folder / "train.jsonl").rename(project.folder / "draft.jsonl")
    (project.folder / "train.jsonl").write_text(earlier)
    os.utime(project.folder / "train.jsonl", (1e9, 1e9))
    assert "planned once train.jsonl is made" in snakemake(project.folder, "-n", "results/train.done")
    snakemake(project.folder, "results/train.done", "--cores", "2")
    assert len(project.open()) == 5


def test_the_rules_of_an_older_workflow_still_find_the_output_of_stores(project):
    rule = 'rule train:\n    input: rules.featshard_stores.output\n    output: touch("trained")\n'
    (project.folder / "Snakefile").write_text(IMPORT + rule)
    project.add(2).save()
    snakemake(project.folder, "trained", "--cores", "2")
    assert len(project.open()) == 2
    assert "Nothing to be done" in snakemake(project.folder, "trained", "--cores", "2")


def test_a_store_is_a_target_and_its_done_file_is_new_only_with_it(project):
    project.add(5).config["sources"]["dev"] = "train.jsonl"
    done = project.folder / "results/dev.done"
    assert project.run("results/dev.done", "--cores", "2").written == {"dev/fbank/0", "dev/fbank/1"}
    made = done.stat().st_mtime_ns
    assert project.run().written == {"train/fbank/0", "train/fbank/1"}
    assert done.stat().st_mtime_ns == made
    project.add(1).run("results/dev.done", "--cores", "2")
    assert done.stat().st_mtime_ns > made
    assert (len(featshard.open(done.with_suffix(""))), len(project.open())) == (6, 5)
    assert_tidy(project)
    assert "'test' is no source. Choose from: train, dev" in project.run("results/test.done", ok=False).text


def test_the_rule_graph_of_a_finished_output_shows_the_pipeline(project):
    project.add(2).build()
    graph = project.run("--rulegraph").text
    names = dict(re.findall(r'(\d+)\[label = "(\w+)"', graph))
    edges = {(names[a], names[b]) for a, b in re.findall(r"(\d+) -> (\d+)", graph)}
    steps = ["manifest", "extract", "validate", "index", "store", "all"]
    assert set(zip(steps, steps[1:], strict=False)) <= edges  # noqa: RUF007
    assert project.plan() == {}


@pytest.mark.parametrize("setting", ["--config", "profile"])
def test_the_scan_runs_as_a_job_where_the_profile_says_so(project, setting):
    project.add(5)
    (project.folder / "site").mkdir()
    (project.folder / "site/config.yaml").write_text("cores: 2\nconfig:\n  submit_all: true\n")
    arguments = (
        ["--profile", "site"] if setting == "profile" else ["--cores", "2", "--config", "submit_all=true"]
    )
    if setting == "profile":
        assert project.run(*arguments).jobs["manifest"] == 1
        assert len(project.open()) == 5
    else:
        assert "train: not known yet" in project.run("-n", *arguments).text
