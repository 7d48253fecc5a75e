"""The config as people save it, and its limits."""

from pathlib import Path

import pytest
import yaml
from corpora import record, write
from hypothesis import given
from hypothesis import strategies as st

from featshard import config
from featshard.config import file as config_file
from featshard.errors import FeatshardError

CONFIG = "# Zoë's takes\nsources:\n  train: café\nfeatures: {fbank: fbank}\n"
BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(20))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
def test_encodings(tmp_path, monkeypatch, encoding):
    monkeypatch.chdir(tmp_path)
    path = write(tmp_path / "c.yaml", CONFIG.replace("\n", "\r\n").encode(encoding))
    assert config_file.load(path) == {"sources": {"train": "café"}, "features": {"fbank": "fbank"}}


def test_a_config_in_utf16_runs_with_paths_beside_it(project):
    record(project.folder / "elsewhere/café/a.wav")
    write(project.folder / "elsewhere/c.yaml", CONFIG.encode("utf-16"))
    assert "train: 1 item" in project.command("run", "elsewhere/c.yaml", "-n").text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("b: &b {x: 1}\nc:\n  <<: *b\n  y: 1\n  y: 2", "line 5: the key 'y' is given twice"),
        (
            "a0: &a0 {x: 1}\n"
            + "".join(f"a{n + 1}: &a{n + 1} {{<<: [{f'*a{n}, ' * 9}]}}\n" for n in range(20)),
            "over 100,000",
        ),
        ("a: &a {<<: *a}", "nests deeper than 32"),
        ("a: !!bool maybe", "cannot be read"),
        ("a: 1\na: 2", "line 2: the key 'a' is given twice"),
        ("sources:\n  007: x", "line 2: .*Put it in quotes"),
        ("sources:\n\ttrain: x", "line 2: .*Replace its tabs"),
        ("output:\xa0x\nb: 1", "no-break spaces"),
        ("a: !!python/name:os.getcwd", "line 1: this is not valid YAML"),
        ("a: " + "[" * 40 + "]" * 40, "nests deeper than 32"),
        ("a: " + "[" * 100_000, "nests deeper than 32"),
        ("a: &a [*a]", "nests deeper than 32"),
        (BOMB, "over 100,000 values"),
        ("#" * (2 << 20), "Is it a manifest"),
    ],
    ids=lambda value: value[:20],
)
def test_faults_are_named(tmp_path, content, message):
    with pytest.raises(FeatshardError, match=message):
        config_file.load(write(tmp_path / "c.yaml", content))


def test_a_source_may_be_a_list_of_paths(project):
    record(project.folder / "a/1.wav")
    record(project.folder / "b/2.wav")
    project.config["sources"]["train"] = ["a", "b"]
    assert [item["id"] for item in project.build()] == ["1", "2"]


def test_null_means_to_mel_what_it_means_to_librosa():
    def settings(**given):
        return config.parse_feature("mel", {"extractor": "mel", **given}, Path.cwd()).own

    assert (settings().high_freq, settings().norm) == (8000, "slaney")
    assert settings(high_freq=None, norm=None, win_length=None) == settings(high_freq=0, norm="none")


@pytest.mark.parametrize(
    "content",
    [
        "a: [y, n, no, On, 1e-3, 1.0e-3, 010, 0o10, 09, 1:30, 1:30.5, 1_000, 0x1F, .inf, ~, 2020-01-02, 1.]",
        "%YAML 1.2\n---\na: no",
        "a: {extractor: my.py:Class, path: C:\\x, z: 1, duration:, id:}\n1: x",
        "a: &n x\nb: {layers:[6], fit:{hours: 1}, *n: 2}",
        "b: &b {x: 1, w: 1}\nc: &c {x: 2}\nd:\n  q: 1\n  <<: *b\ne: {<<: [*b, *c], w: 3}",
        "",
    ],
)
def test_values_and_their_order_are_those_of_pyyaml(tmp_path, content):
    assert repr(config_file.load(write(tmp_path / "c.yaml", content))) == repr(yaml.safe_load(content))


@given(st.text("0123456789.:_-+exobnyNO~", min_size=1, max_size=6))
def test_a_plain_value_has_pyyamls_type(tmp_path_factory, value):
    try:
        expected = yaml.safe_load(content := f"a: {value}\nb: {{c: {value}}}\n")
    except (yaml.YAMLError, ValueError):
        return
    assert config_file.load(write(tmp_path_factory.getbasetemp() / "plain.yaml", content)) == expected


def test_of_two_merges_nothing_is_dropped(tmp_path):
    path = write(tmp_path / "c.yaml", "<<: {x: 1, w: 1}\n<<: {x: 2}\n")
    assert config_file.load(path) == {"x": 2, "w": 1}
