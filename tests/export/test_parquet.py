"""`export --format parquet`, read back by Hugging Face `datasets` and by Arrow."""

import io
import json
import shutil

import datasets
import numpy as np
import pyarrow.parquet as pq
import pytest
import soundfile
from helpers import Project
from huggingface_hub import DatasetCard
from training_helpers import SMALL_STORE, varied_store

from featshard import FeatshardError
from featshard.export import export, parquet


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return varied_store(Project(tmp_path_factory.mktemp("parquet")))


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    return lambda folder: datasets.load_dataset(str(folder))


def test_datasets_reads_every_value_in_its_type(store, tmp_path, load, monkeypatch):
    monkeypatch.setattr(parquet, "GROUP_BYTES", 100_000)
    monkeypatch.setattr(parquet, "FILE_BYTES", 200_000)
    export(store.path, out := tmp_path / "out", "parquet", None, False)
    files = [pq.ParquetFile(path) for path in out.glob("train/*.parquet")]
    assert sum(file.num_row_groups for file in files) > len(files) > 1
    (rows,) = load(out).values()
    assert rows.split == "train" and rows.column_names == list(store[0])
    for row, item in zip(rows, store, strict=True):
        wave, rate = soundfile.read(io.BytesIO(row.pop("audio")["bytes"]), dtype="float32")
        assert rate == 16_000 and np.array_equal(wave, item["audio"])
        for name, value in row.items():
            np.testing.assert_array_equal(value, item[name])
    card = (out / "README.md").read_text()
    assert "| mine.py:Tokens" in card and str(store.path.parents[1]) not in card
    kinds, number = rows.features, datasets.Value
    assert kinds["fbank"] == datasets.List(datasets.List(number("float16"), length=80))
    assert kinds["tokens"] == datasets.List(datasets.List(number("uint16"), length=2))
    assert kinds["vector"] == datasets.List(number("float32"), length=192)
    assert (kinds["energy"], kinds["score"]) == (number("float32"), number("float64"))
    assert kinds["audio"] == datasets.Audio(16_000, decode=False)
    assert rows.with_format("numpy")[0]["fbank"].shape == store[0]["fbank"].shape


def test_columns_with_gaps_and_lists_get_types_and_the_rest_is_json(project, tmp_path, load):
    columns = {
        "age": [None, 31, None, 2**60],
        "snr": [1, None, 2.5, 3],
        "tags": [[], ["a", "b"], None, ["c"]],
        "odd|<b>": [True, 1, None, 0],
        "inexact": [2**60, 0.5, None, None],
        "nested": [{"a": [1]}, None, [2], "é"],
    }
    for number, row in enumerate(project.add(4).rows):
        row |= {name: values[number] for name, values in columns.items()}
    said = export(project.build().path, tmp_path / "out", "parquet", None, False)
    rows = load(tmp_path / "out")["train"]
    assert [rows.features[name].dtype for name in ("age", "snr")] == ["int64", "float64"]
    for name, values in columns.items():
        is_json = name not in ("age", "snr", "tags")
        assert (f"{name!r} has mixed or nested" in said) == is_json
        assert [json.loads(value) if is_json and value else value for value in rows[name]] == values
    assert r"| odd\|\<b\> | JSON text |" in (tmp_path / "out/README.md").read_text()


def test_stores_become_the_splits_of_one_data_set_whose_card_keeps_a_users_words(store, tmp_path, load):
    out, readme = tmp_path / "out", tmp_path / "out/README.md"
    export(SMALL_STORE, out, "parquet", None, False)
    readme.write_text(readme.read_text().replace("---\n", "---\nlicense: mit\n", 1) + "\nCite us.\n")
    export(shutil.copytree(SMALL_STORE, tmp_path / "dev-clean"), out, "parquet", None, False)
    assert load(out).num_rows == {"dev_clean": 40, "train": 40}
    card = DatasetCard.load(readme)
    assert card.data.license == "mit" and card.text.endswith("\nCite us.\n")
    assert card.text.count("| 40 |") == 2 and "a frame every 10 ms" in card.text

    with pytest.raises(FeatshardError, match="train exists"):
        export(SMALL_STORE, out, "parquet", None, False)
    with pytest.raises(FeatshardError, match="holds the split 'dev_clean', whose column"):
        export(store.path, out, "parquet", None, True)
    export(SMALL_STORE, out, "parquet", None, True)
    assert readme.read_text() == card.content


@pytest.mark.parametrize(
    ("text", "message"),
    [("---\nconfigs: []\n---\n", "describes another data set"), ("---\n[a\n---\n", "Mend or remove it")],
)
def test_a_card_that_is_not_ours_is_left_alone(tmp_path, text, message):
    (tmp_path / "README.md").write_text(text)
    with pytest.raises(FeatshardError, match=message):
        export(SMALL_STORE, tmp_path, "parquet", None, False)
    assert [path.read_text() for path in tmp_path.iterdir()] == [text]
