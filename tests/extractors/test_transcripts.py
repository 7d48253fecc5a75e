"""`tokenizer` and `phonemes`, beside their libraries' own output."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import sentencepiece
import tokenizers
import transformers
from helpers import fetched, loaded
from phonemizer import phonemize

import featshard
from featshard import FeatshardError
from featshard.extractors.base import Example
from featshard.features import hub

TEXTS = ["The ferry left at five.", "", "all  the little boats " * 200, "IT IS A GOOD BOOK", "née 東京"]
needs_espeak = pytest.mark.skipif(not shutil.which("espeak-ng"), reason="eSpeak NG is not installed")


def train(path, size=40, **options):
    with path.open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(TEXTS[:4]),
            model_writer=file,
            vocab_size=size,
            model_type="bpe",
            minloglevel=2,
            **options,
        )
    return sentencepiece.SentencePieceProcessor(model_file=str(path))


def with_texts(project, **features):
    for row, text in zip(project.add(len(TEXTS), 0.1).rows, TEXTS, strict=True):
        row["text"] = text
    project.config["features"] = features
    return project


def test_sentencepiece_ids_and_the_stores_copy(project):
    own, ids = train(project.folder / "bpe.model"), {"extractor": "tokenizer", "model": "bpe.model"}
    with_texts(project, ids=ids, framed=ids | {"special_tokens": True, "dtype": "uint8"}).run()
    for item in project.open():
        np.testing.assert_array_equal(item["ids"], np.array(own.encode(item["text"]), np.int32), strict=True)
        assert item["framed"].tolist() == own.encode(item["text"], add_bos=True, add_eos=True)
    assert "does not know some of its text" in (project.store_path / "validation.json").read_text()

    own = train(project.folder / "bpe.model", 50)
    assert len(project.plan()) == 4
    assert project.build()[0]["ids"].tolist() == own.encode(TEXTS[0])
    (copy,) = project.store_path.glob("tokenizer-*.zip")
    copy.write_bytes(copy.read_bytes()[:-99])
    assert copy.name in project.command("verify", project.store_path, ok=False).text
    with pytest.raises(FeatshardError, match="run the workflow to restore it"):
        project.open().tokenizer("ids")
    project.build()

    project.command("push", project.store_path, project.folder / "elsewhere")
    (project.folder / "bpe.model").unlink()
    store = featshard.open(project.folder / "elsewhere")
    tokenizer = store.tokenizer("framed")
    assert (len(tokenizer), tokenizer.decode(store[0]["framed"])) == (50, TEXTS[0])
    assert store.extractor("ids")("left at five").tolist() == own.encode("left at five")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("distilbert/distilbert-base-uncased", "it is a good book"),
        ("facebook/wav2vec2-base-960h", TEXTS[3]),
        ("openai/whisper-tiny", TEXTS[3]),
    ],
)
def test_published_tokenizers(project, name, text):
    fetched(name)
    ids = {"extractor": "tokenizer", "model": name}
    store = with_texts(project, ids=ids, framed=ids | {"special_tokens": True}).build()
    own = transformers.AutoTokenizer.from_pretrained(name)
    for item in store:
        assert item["ids"].tolist() == own(item["text"], add_special_tokens=False)["input_ids"]
        assert item["framed"].tolist() == own(item["text"])["input_ids"]
    assert store.tokenizer("framed").decode(store[3]["framed"]) == text
    assert store.extractor("ids")(TEXTS[3]).tolist() == store[3]["ids"].tolist()


def test_parakeets_tokenizer_needs_no_weights_and_merges_no_repeats(project):
    try:
        hub.resolve(name := "nvidia/parakeet-ctc-0.6b", None)
    except hub.ModelUnreachable as error:
        pytest.skip(str(error))
    tokenizer = with_texts(project, ids={"extractor": "tokenizer", "model": name}).build().tokenizer("ids")
    assert tokenizer.decode(tokenizer.encode("he had had enough")) == "he had had enough"


def test_a_file_that_truncates_loses_no_token_and_weights_do_not_count(project, tiny):
    folder = Path(shutil.copytree(tiny("bert"), project.folder / "bert"))
    own = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    expected = own.encode(TEXTS[2], add_special_tokens=False).ids
    own.enable_truncation(128)
    own.enable_padding(length=128)
    own.save(str(project.folder / "cut.json"))
    features = {name: {"extractor": "tokenizer", "model": name} for name in ("bert", "cut.json")}
    store = with_texts(project, folder=features["bert"], file=features["cut.json"]).build()
    assert store[2]["file"].tolist() == store[2]["folder"].tolist() == expected
    assert len(store[0]["file"]) < 128 < len(expected)
    (folder / "model.safetensors").unlink()
    assert project.plan() == {}
    (folder / "added_tokens.json").write_text('{"ferry": 77}')
    assert set(project.plan()) == {"folder/0", "folder/1"}


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("train.jsonl", "does not load.*Name a SentencePiece"),
        ("bpe.model", "neither a path"),
        ("audio", "audio"),
    ],
)
def test_what_is_no_tokenizer_is_refused(project, model, message):
    with pytest.raises(FeatshardError, match=message):
        with_texts(project, ids={"extractor": "tokenizer", "model": model}).build()


def phonemes_of(text, **settings):
    engine = loaded(extractor="phonemes", **settings)
    return engine.compute([engine.prepare(Example(text=text))], [text])[0]


@needs_espeak
def test_phonemes_are_stored_as_text_and_can_be_tokenized(project):
    own = train(project.folder / "bytes.model", 290, byte_fallback=True, normalization_rule_name="identity")
    ids = {"extractor": "tokenizer", "model": "bytes.model", "from": "ipa"}
    store = with_texts(project, ipa={"extractor": "phonemes", "language": "en-us"}, ids=ids).build()
    assert store[0]["ipa"] == phonemize(TEXTS[0], strip=True) == store.extractor("ipa")(TEXTS[0])
    assert store[1]["ipa"] == "" and store[2]["ipa"].count("boʊts") == 200
    assert store[0]["ids"].tolist() == own.encode(store[0]["ipa"])


@needs_espeak
@pytest.mark.parametrize(
    ("language", "text", "spoken"),
    [
        ("en-us", "IT WAS GIVEN TO US", "it was given to us"),
        ("en-us", "TELL US [noise] IT IS", "tell us noise it is"),
        ("en-us", "The US needs IT", "The US needs IT"),
        ("en-us", "one\0two\nthree", "one two three"),
        ("tr", "IŞIK İYİ", "ışık iyi"),
        ("de", "Guten Morgen", "Guten Morgen"),
    ],
)
def test_words_in_capitals_are_spelled_out_only_among_others(language, text, spoken):
    command = ["espeak-ng", "-q", "--ipa", "-v", language, spoken]
    expected = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert phonemes_of(text, language=language, stress=True).split() == expected.split()


@needs_espeak
def test_separators_punctuation_and_an_unknown_language():
    found = phonemes_of("See, me!", separator=" ", word_separator=" | ", punctuation=True)
    assert found == "s iː, | m iː!"
    with pytest.raises(FeatshardError, match=r"no language 'fr'.*fr-fr"):
        phonemes_of("oui", language="fr")
