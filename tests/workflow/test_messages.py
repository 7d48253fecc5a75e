"""What a run prints, and how it meets a Snakemake or a folder that it cannot work with."""

import os
import subprocess
import sys

import pytest
from helpers import ROOT

from featshard import FeatshardError
from featshard.workflow import limits


def with_start_up_code(project, code):
    (project.folder / "site").mkdir()
    (project.folder / "site/sitecustomize.py").write_text(code)
    project.environment["PYTHONPATH"] = f"{project.folder / 'site'}:{ROOT / 'src'}"


def test_a_run_prints_its_plan_and_its_result_and_little_else(project):
    text = project.add(9).run().text
    assert len(text.splitlines()) < 20 and text.startswith("Plan for"), text
    assert "featshard.open(" in text and "nakemake" not in text

    project.audio(5).write_bytes(b"not audio" * 99)
    text = project.run(ok=False).text
    assert len(text.splitlines()) < 20 and "'u5'" in text, text
    assert "Exception" not in text and "Error" not in text
    assert "Error in rule extract" in project.start("run", "config.yaml", "--verbose").communicate()[0]


def test_a_snakemake_that_has_lost_a_private_name_runs_on_with_one_warning(project):
    lose = (
        "import sys\n"
        "if '-m' in sys.orig_argv:\n"
        "    from snakemake import modules, rules\n"
        "    from featshard.workflow import internals\n"
        "    class Without:\n"
        "        def __init__(self, workflow): self.workflow = workflow\n"
        "        def __getattr__(self, name):\n"
        "            raise AttributeError(f'Workflow has no {name}')\n"
        "    for name in ('mode', 'profile_resources', 'is_made_by_a_rule', 'end_dry_run_at_its_table'):\n"
        "        def changed(workflow, *more, real=getattr(internals, name), **named):\n"
        "            return real(Without(workflow), *more, **named)\n"
        "        setattr(internals, name, changed)\n"
    )
    with_start_up_code(project.add(5), lose)
    text = project.run().text
    assert text.count("warning: this Snakemake or its plugin has changed") == 1, text
    assert len(project.open()) == 5


def test_an_old_snakemake_is_told_the_version_that_is_needed(project):
    with_start_up_code(
        project, "import snakemake.common as c, snakemake as s; c.__version__ = s.__version__ = '8.30.0'"
    )
    project.add(1).save()
    command = [
        sys.executable,
        "-m",
        "snakemake",
        "-n",
        "-s",
        ROOT / "Snakefile",
        "--configfile",
        "config.yaml",
    ]
    done = subprocess.run(
        command, cwd=project.folder, env=os.environ | project.environment, capture_output=True, text=True
    )
    assert done.returncode and "9.27" in done.stdout + done.stderr, done.stderr
    assert "9.27" in project.run(ok=False).text


@pytest.mark.parametrize(
    ("defaults", "asked"),
    [
        ([], 8000),
        (["slurm_partition=cpu"], 8000),
        (["mem_mb=300*attempt"], 300),
        (["mem=5*attempt*100"], 500),
    ],
)
def test_the_rules_ask_for_memory_only_where_the_profile_does_not(project, defaults, asked):
    flags = ["--default-resources", *defaults] if defaults else []
    text = project.add(1).run("-n", "--verbose", "--executor", "slurm", "--jobs", "2", *flags).text
    assert f"mem_mb={asked}," in text.partition("rule extract:")[2].partition("\n\n")[0]


@pytest.mark.parametrize("name", ["it's $x", "run%j", "back\\slash"])
def test_a_working_folder_that_slurm_would_expand_is_named(tmp_path, monkeypatch, name):
    (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / name)
    with pytest.raises(FeatshardError, match="Run from another folder") as raised:
        limits.require_fit_for_slurm("")
    assert name in str(raised.value)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as a second user")
def test_a_second_user_is_told_whose_folder_is_in_the_way(project):
    project.add(1).save()
    (project.folder / ".snakemake/locks").mkdir(parents=True)
    for folder in (project.folder, *project.folder.parents[:3]):
        folder.chmod(folder.stat().st_mode | 0o755)
    # Python itself may lie where only root can read, so all is imported before the user changes.
    code = "import os, featshard.workflow.launch, featshard.cli as c\n"
    code += "os.setuid(65534); c.main(['run', 'config.yaml'])"
    done = subprocess.run([sys.executable, "-c", code], cwd=project.folder, capture_output=True, text=True)
    assert done.returncode == 1 and "Traceback" not in done.stderr, done.stderr
    assert "you may not write to" in done.stderr and "umask 002" in done.stderr
