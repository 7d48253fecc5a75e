"""Each check can fail, and a shard that fails one never reaches the index."""

import os
import shutil

import msgspec
import numpy as np
import pytest
from helpers import contents, flip_bit

from featshard import FeatshardError
from featshard.extraction import steps as work
from featshard.format.tar import Tar
from featshard.inspection.verify import verify


def with_array(change):
    def spoil(entry, array, metadata):
        array = change(array)
        return msgspec.structs.replace(entry, shape=array.shape), array, metadata

    return spoil


SPOILERS = {
    "its ids, or their order": lambda entry, array, row: (
        msgspec.structs.replace(entry, id="other"),
        array,
        row,
    ),
    "its dtype is float64": with_array(lambda array: array.astype(np.float64)),
    r"its shape is \(\d+, 79\)": with_array(lambda array: array[:, 1:].copy()),
    r"should give \d+ frames": with_array(lambda array: array[1:]),
    "NaN or infinite": with_array(lambda array: array * np.float32("inf")),
    "its metadata differs": lambda entry, array, row: (entry, array, row.replace(b"item", b"meti")),
    "another input": lambda entry, array, row: (msgspec.structs.replace(entry, key=1), array, row),
}


@pytest.mark.parametrize("message", SPOILERS)
def test_a_tar_that_was_written_wrong_is_discarded(project, monkeypatch, message):
    from featshard.format.encodings import Npy

    wrap = work.wrap

    def faulty_wrap(entry, content, pieces, metadata, suffix):
        array = Npy().parse(b"".join(pieces), np.dtype("float32"))
        if entry.id == "u5":
            entry, array, metadata = SPOILERS[message](entry, array, metadata)
        return wrap(entry, content, Npy().encode(array), metadata, suffix)

    monkeypatch.setattr(work, "wrap", faulty_wrap)
    with pytest.raises(FeatshardError, match=f"(?s)failed validation.*{message}"):
        project.add(8).build()
    assert sorted(contents(project.store_path)) == ["fbank/000000.tar", "manifest.sqlite"]


def test_a_tar_that_came_from_elsewhere_is_reread_before_it_is_indexed(project):
    project.add(8).build()
    tar = project.store_path / "fbank/000001.tar"
    (project.store_path / "dataset.yaml").unlink()
    flip_bit(tar, 2000, keep_time=False)
    with pytest.raises(FeatshardError, match=r"(?s)000001.tar.*'u4'.*wrong checksum"):
        project.build()
    assert not (project.store_path / "dataset.yaml").exists()
    assert project.plan() == {"fbank/1": "extract"}


def test_verify_finds_a_flipped_bit_anywhere(project):
    project.add(2, seconds=0.03).build()
    sound = contents(project.store_path)
    for name in ("fbank/000000.tar", "index.bin"):
        path, size = project.store_path / name, len(sound[name])
        for offset in [0, size - 1, *np.random.default_rng(0).integers(size, size=120).tolist()]:
            flip_bit(path, offset)
            try:
                found = any(finding.damage for finding in verify(project.store_path))
            except FeatshardError:
                found = True
            assert found, (name, offset)
            flip_bit(path, offset)
            (project.store_path / "validation.json").write_bytes(sound["validation.json"])
    assert not any(finding.damage for finding in verify(project.store_path))


def test_verify_names_the_item_and_the_next_run_repairs_it(project):
    project.add(12).build()
    sound, tar = contents(project.store_path), project.store_path / "fbank/000001.tar"
    assert "is sound" in project.command("verify", project.store_path).text
    flip_bit(tar, Tar(tar).table().entries[2].offset + 500)
    assert project.plan() == {}
    with pytest.raises(FeatshardError, match="'u6' is damaged"):
        project.open()["u6"]["fbank"]

    result = project.command("verify", project.store_path, ok=False)
    assert result.code == 1
    assert "000001.tar" in result.text
    assert "'u6'" in result.text
    assert "'u6'" in project.status()["features"]["fbank"]["failed"][0]["cause"]
    assert project.run().written == {"train/fbank/1"}
    assert contents(project.store_path) == sound


def test_verify_on_a_read_only_store(project, small_disk):
    project.add(4).build()
    copy = shutil.copytree(project.store_path, small_disk.path / "train")
    flip_bit(copy / "fbank/000000.tar", 2000)
    small_disk.remount("ro")
    text = project.command("verify", copy, ok=False).text
    assert "'u0'" in text
    assert "read-only, so nothing was marked" in text
    assert os.listdir(copy / "fbank") == ["000000.tar"]  # noqa: PTH208
