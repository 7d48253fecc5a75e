"""A copy of a store that lacks a feature's folder, or a file that reading does not need."""

import shutil

import pytest

import featshard
from featshard.cli import main


def command(capsys, *arguments):
    with pytest.raises(SystemExit) as caught:
        main(list(map(str, arguments)))
    return caught.value.code, "".join(capsys.readouterr())


def test_commands_name_the_missing_feature_and_go_on(project, capsys):
    project.config["features"] = {"audio": "audio", "fbank": "fbank"}
    store = project.add(1).build()
    copy = shutil.copytree(store.path, project.folder / "copy", ignore=shutil.ignore_patterns("audio"))
    page, lacks = project.folder / "report.html", "lacks the tars of 'audio'"

    code, text = command(capsys, "report", copy, page)
    assert code == 0 and lacks in text
    assert all(part in page.read_text() for part in ("lacks the tars of", "Values of fbank", "Silence: 0"))
    assert "['fbank']" in command(capsys, "show", copy)[1]
    code, text = command(capsys, "show", copy, "u0")
    assert code == 0 and lacks in text and "fbank: float32" in text
    with pytest.raises(featshard.FeatshardError, match=r"lacks the feature 'audio'.*name the features"):
        featshard.open(copy)[0]["audio"]

    (tar := copy / "fbank/000000.tar").write_bytes(b"cut")
    code, text = command(capsys, "verify", copy)
    assert code == 1 and "the feature 'audio'" in text and f"{tar} is truncated" in text
    assert "read-only" not in text

    shutil.rmtree(copy / "fbank")
    assert command(capsys, "report", copy, page)[0] == 0 and "No feature is here" in page.read_text()


def test_show_and_report_do_without_the_validation_record_and_the_manifest(project, capsys):
    project.add(2).config |= {"on_error": "skip", "max_skipped": 1}
    project.audio(1).write_bytes(b"no audio")
    store, page = project.build().path, project.folder / "report.html"
    (store / "validation.json").write_text("{")
    assert "validation.json is damaged" in command(capsys, "show", store)[1]
    for name in ("validation.json", "manifest.sqlite"):
        (store / name).unlink()
        code, text = command(capsys, "show", store)
        assert code == 0 and "fbank: float32" in text and "its 1 skipped item cannot be listed" in text
        assert command(capsys, "show", store, "u0")[0] == 0
        message = command(capsys, "show", store, "u1")[0]
        assert "has no item 'u1'" in message and "may have been skipped" in message
        assert command(capsys, "report", store, page)[0] == 0
        assert "validation.json is missing" in page.read_text()
