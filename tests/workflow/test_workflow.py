"""The three ways of use, through real Snakemake."""

import json
import os
import re
import shutil
import subprocess
import sys

import jsonschema
import pytest
import yaml
from helpers import EXAMPLE, ROOT, assert_tidy, contents, fetched

import featshard
from featshard import FeatshardError, config


@pytest.fixture
def checkout(tmp_path):
    """A copy of the files that Snakemake uses in a checkout."""
    for name in ("workflow", "profiles", "slurm", "envs", "config", "example"):
        shutil.copytree(ROOT / name, tmp_path / name)
    shutil.copy(ROOT / "Snakefile", tmp_path)

    def snakemake(*arguments):
        command = [sys.executable, "-m", "snakemake", *arguments]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout + done.stderr

    return snakemake


def test_the_example_is_planned_run_and_then_finished(checkout, tmp_path):
    plan = checkout("-n")
    assert "example: 24 items, 0.021 hours (75 s), 3 shards" in plan
    assert "fbank: 3 CPU jobs" in plan
    assert len(plan.splitlines()) < 25 and "wildcards:" not in plan
    assert checkout("-n", "--verbose").count("rule extract:") == 3
    assert not (tmp_path / "results").exists()

    assert "featshard.open('results/example')" in checkout("--cores", "2")
    store = featshard.open(tmp_path / "results/example")
    assert (store["2-10-0004"]["text"], store["2-10-0004"]["speaker"]) == ("GOOD MORNING", "2")
    megabytes, files = re.search(r"about ([\d.]+) MB .*; (\d+) files", plan).groups()
    assert float(megabytes) * 1e6 == pytest.approx(store.info["features"]["fbank"]["bytes"], rel=0.05)
    assert int(files) == len(contents(store.path)) + 1  # example.done
    assert "Nothing to be done" in checkout("--cores", "2")
    assert sum(map(len, contents(EXAMPLE).values())) < 1.5e6


def test_a_users_config_replaces_the_example(checkout, tmp_path):
    (tmp_path / "mine.yaml").write_text(
        "sources: {mine: example/corpus}\nfeatures: {ceps: {extractor: mfcc}}"
    )
    plan = checkout("-n", "--configfile", "mine.yaml").partition("Plan for")[2]
    assert "mine: 24 items, 0.021 hours (75 s), 1 shard\n" in plan
    assert "fbank" not in plan
    assert "example" not in plan.partition("\n")[2]


def test_the_workflow_passes_snakemakes_lint(checkout):
    assert "good condition" in checkout("--lint")


def test_the_workflow_runs_as_the_catalog_deploys_it(project):
    """Snakedeploy copies `config/`, and writes a Snakefile that takes all rules of `workflow/Snakefile`."""
    usage = yaml.safe_load((ROOT / ".snakemake-workflow-catalog.yml").read_text())["usage"]
    assert usage["software-stack-deployment"]["conda"] and (ROOT / "config/README.md").is_file()
    (project.folder / "Snakefile").write_text(
        'configfile: "config.yaml"\n'
        f'module featshard:\n    snakefile: "{ROOT}/workflow/Snakefile"\n    config: config\n'
        "use rule * from featshard\n"
    )
    project.add(2).save()
    command = [sys.executable, "-m", "snakemake", "--cores", "1", usage["mandatory-flags"]["flags"]]
    done = subprocess.run(command, cwd=project.folder, capture_output=True, text=True)
    assert (done.returncode, "Read it in Python" in done.stderr) == (0, True), done.stderr
    assert len(project.open()) == 2
    (record,) = project.folder.glob(".snakemake/metadata/*")  # Snakemake's own, of train.done
    record.unlink()
    assert_tidy(project)


def test_the_plan_loads_no_model_and_warns_of_sizes(project, tiny):
    model = shutil.copytree(tiny("wavlm"), project.folder / "model")
    (model / "model.safetensors").write_bytes(b"")
    huge = json.loads((model / "config.json").read_text()) | {"hidden_size": 10**6}
    (model / "config.json").write_text(json.dumps(huge))
    project.add(1).config |= {"shard_size": 1000}
    project.rows = [project.rows[0] | {"id": str(number), "duration": 3600} for number in range(2000)]
    project.config["features"]["states"] = {"extractor": "ssl", "model": "model"}
    result = project.run("-n", "--profile", "slurm")
    assert result.jobs | {"extract": 2, "extract_gpu": 2, "fetch_model": 1} == result.jobs
    assert "2,000 items, about 2,000.0 hours, 2 shards" in result.text
    assert "warning: a tar of train/states would be about 720.0 TB, over 10 GB" in result.text
    assert "warning: the disk is too small" in result.text
    assert not (project.folder / "results").exists()


def test_duplicates_and_missing_audio_are_reported_together_before_any_job(project):
    project.add(9).rows[7]["id"] = "u2"
    project.audio(4).unlink()
    result = project.run(ok=False)
    assert re.search(r"train.jsonl, line 8: duplicate id 'u2', first at .*line 3", result.text)
    assert re.search(r"train.jsonl, line 5: item 'u4': the audio file .*4.flac does not exist", result.text)
    assert result.jobs == {}
    assert not project.store_path.exists()


def test_two_runs_give_the_same_bytes(project, tiny):
    project.add(6).config["features"]["wavlm"] = {
        "extractor": "ssl",
        "model": tiny("wavlm"),
        "shards_per_job": 2,
    }
    stores = []
    for output in ("results", "again"):
        project.config["output"] = output
        assert len(project.run().written) == 4
        stores.append(contents(project.store_path))
    assert stores[0] == stores[1]


def test_odd_characters_in_paths_reach_no_shell_or_pattern(project):
    project.add(2).config["output"] = "out {x} $(touch made) 'q'"
    project.run()
    assert len(project.open()) == 2
    assert not (project.folder / "made").exists()


def test_jobs_use_the_fetched_model_offline_and_the_pin_holds(project):
    name = "openai/whisper-tiny"
    revision = fetched(name).name
    project.add(1).config["features"] = {"states": {"extractor": "ssl", "model": name, "layers": 0}}
    project.environment["HF_HUB_OFFLINE"] = "1"
    result = project.run()
    assert result.jobs["fetch_model"] == 1
    assert project.open().info["features"]["states"]["model"]["revision"] == revision

    # In another cache, the main branch has moved on. The store alone keeps the pin.
    repository = project.folder / "hub" / "models--openai--whisper-tiny"
    for commit in (revision, "1" * 40):
        shutil.copytree(
            fetched(name), repository / "snapshots" / commit, ignore=shutil.ignore_patterns("model*")
        )
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("1" * 40)
    project.environment["HF_HUB_CACHE"] = str(project.folder / "hub")
    shutil.rmtree(project.folder / "results/.featshard")
    assert "states: up to date" in project.run("-n").text
    project.config["features"]["states"]["revision"] = "main"
    assert "settings or model changed" in project.run("-n").text


def test_jobs_on_one_machine_get_a_gpu_each_even_without_file_locks(project):
    """With a stand-in for nvidia-smi. PyTorch finds no device, so `auto` warns and `cuda` fails."""
    tool = project.folder / "bin/nvidia-smi"
    tool.parent.mkdir()
    tool.write_text("#!/bin/sh\nseq 0 15\n")
    tool.chmod(0o755)
    project.environment = {"PATH": f"{tool.parent}:{os.environ['PATH']}", "CUDA_VISIBLE_DEVICES": "13,15"}
    (tool.parent / "sitecustomize.py").write_text(  # as on Lustre that is mounted without `flock`
        "import errno, fcntl\n"
        "def unsupported(*_): raise OSError(errno.ENOSYS, 'Function not implemented')\n"
        "fcntl.flock = fcntl.lockf = unsupported\n"
    )
    project.environment["PYTHONPATH"] = f"{tool.parent}:{ROOT / 'src'}"
    (project.folder / "which.py").write_text(
        "import os, pathlib, time, torch\n"
        "class Which:\n"
        "    sample_rate, prefers_gpu = 16000, True\n"
        "    def __call__(self, waves):\n"
        "        pathlib.Path(f'job-{os.getpid()}').touch()\n"
        "        for _ in range(600):\n"
        "            time.sleep(0.1 * (len(list(pathlib.Path().glob('job-*'))) < 2))\n"
        "        return [int(os.environ['CUDA_VISIBLE_DEVICES'])] * len(waves)\n"
    )
    project.add(8).config["features"] = {"gpu": {"extractor": "which:Which"}}
    result = project.run("--cores", "8")
    assert (result.jobs["extract_gpu"], "cannot be locked" in result.text) == (2, True)
    assert {int(item["gpu"]) for item in project.open()} == {13, 15}
    assert "finds none, so it ran on CPU" in result.text.partition("Read it in Python")[2]

    project.environment["CUDA_VISIBLE_DEVICES"] = ""
    project.config["features"] = {"fbank": {"extractor": "fbank", "device": "cuda"}}
    assert "this machine shows no GPU" in project.run(ok=False).text


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"shard_sise": 3}, "unknown key `shard_sise`. Did you mean 'shard_size'"),
        ({"shard_size": 0}, "`shard_size` is 0: expected `int` >= 1"),
        ({"on_error": "skpi"}, "Did you mean 'skip'"),
        ({"sources": {}}, "`sources` is missing or empty"),
        ({"sources": {"../up": "x"}}, "cannot name a folder"),
        ({"sources": {"a": {"pth": "x"}}}, "`sources.a.pth`. Did you mean 'path'"),
        ({"features": {"$(x)": "fbank"}}, "cannot name a folder"),
        ({"features": {"text": "fbank"}}, "every store has its own 'text'"),
        ({"features": {"a": {"extractor": "fbnak"}}}, "Did you mean 'fbank'"),
        ({"features": {"a": {"extractor": "fbank", "dtyp": "float16"}}}, "Did you mean 'dtype'"),
        ({"features": {"a": {"extractor": "fbank", "dtype": "flaot16"}}}, "Did you mean 'float16'"),
        ({"features": {"a": {"extractor": "ssl"}}}, "`features.a.model` is missing"),
    ],
)
def test_a_wrong_config_names_the_key(project, change, message):
    project.config |= change
    with pytest.raises(FeatshardError, match=f"config.yaml: .*{re.escape(message)}"):
        project.settings()


@pytest.mark.parametrize("output", ["s3://bucket/out", "gs://b", "s3:/bucket", "simplecache::https://x/y"])
def test_an_output_that_is_a_url_is_refused_with_the_way_there(project, output):
    with pytest.raises(FeatshardError, match=r"only to a folder.*featshard push"):
        config.parse(project.config | {"output": output})
    assert config.parse(project.config | {"output": "runs/12:30/out"}).output.name == "out"


def test_the_schema_is_current_and_accepts_the_examples():
    schema = json.loads((ROOT / "config/config.schema.json").read_text())
    assert schema == json.loads(json.dumps(config.schema())), "run `make schema`"
    for path in (ROOT / "config").glob("*.yaml"):
        jsonschema.validate(yaml.safe_load(path.read_text()), schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(
            {"sources": {"a": "x"}, "features": {"f": {"extractor": "fbank", "bnis": 1}}}, schema
        )


def test_a_run_ends_without_waiting_for_snakemakes_rate_limit(project):
    project.add(2).save()
    run = project.start("run", "config.yaml", "--cores", "1", "--max-jobs-per-timespan", "100/1h")
    try:
        assert "Read it in Python" in run.communicate(timeout=120)[0]
    finally:
        run.kill()


def test_a_job_collects_garbage_once_it_has_started(project):
    code = "import gc\nclass Gc:\n    sample_rate = 16000\n    def __call__(self, waves):\n"
    (project.folder / "own.py").write_text(
        code + "        return [w[:1] * 0 + gc.isenabled() for w in waves]"
    )
    project.add(8).config |= {"shards_per_job": 2, "features": {"gc": {"extractor": "own:Gc"}}}
    project.run("--cores", "1")  # with more, the second shard is computed while the first is written
    assert project.open()[7]["gc"] == 1
