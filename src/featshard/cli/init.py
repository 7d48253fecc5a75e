"""`featshard init`: looks at a corpus, and writes a commented config for it."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from featshard import audio
from featshard.config import RunSettings
from featshard.errors import FeatshardError, plural
from featshard.manifest import sampling
from featshard.manifest.scan import Scan, scan
from featshard.sources import SourceSettings, globs
from featshard.sources.stores.parent import Derivation, Parent, stores_at
from featshard.util.settings import parse

_PRECISION = "precision: float16}  # the best on a GPU; remove it for values within 1e-3 of the stock model"
PRESETS = {
    "asr": ("filterbanks for speech recognition", ["fbank: {extractor: fbank, bins: 80}"]),
    "wavlm": (
        "WavLM layers, aligned for Lhotse",
        [
            "wavlm: {extractor: ssl, model: microsoft/wavlm-base-plus, layers: [6, 12], align: true,",
            f"        {_PRECISION}",
        ],
    ),
    "tts": (
        "mel spectrograms, pitch, energy, codec tokens and audio, for speech synthesis",
        [
            "mel: {extractor: mel, preset: bigvgan}   # at 24 kHz; or vocos, or hifigan at 22,050 Hz",
            "pitch: {extractor: pitch, like: mel, method: autocorrelation}",
            "energy: {extractor: energy, like: mel}",
            "tokens: {extractor: codec, model: facebook/encodec_24khz, bandwidth: 6, dtype: uint16}",
            "audio: {extractor: audio, format: flac, sample_rate: 24000}",
        ],
    ),
    "units": (
        "deduplicated k-means units of a HuBERT layer",
        [
            "l6: {extractor: ssl, model: facebook/hubert-base-ls960, layers: [6], store: false,",
            f"     {_PRECISION}",
            "units: {extractor: kmeans, from: l6, clusters: 500, fit: {hours: 10}, dedup: true}",
        ],
    ),
    "raw": (
        "cuts, transcripts, word times and filters, for long recordings with no text",
        [
            "words: {extractor: transcribe, model: openai/whisper-large-v3-turbo,   # on a CPU: whisper-base",
            f"        {_PRECISION}",
            "mos: {extractor: quality}",
            "times: {extractor: align, model: facebook/wav2vec2-base-960h}   # a CTC model of your language",
            "fbank: {extractor: fbank, bins: 80}",
        ],
    ),
}
_SOURCE = """\
  {name}:
    path: {path}{options}
    # limit: 50       # try the config on a few items
    # shuffle: 0      # spread the speakers over the shards
    # speeds: [0.9, 1.0, 1.1]
"""
_RAW_SOURCES = """\
  {speech}:   # pieces of speech, each with a transcript and a score
    path: {path}{options}
    segments: {{by: vad, max: 30}}
    # limit: 50       # try the config on a few pieces
    features: [words, mos]
  {aligned}:   # the clean ones, with the time of each word
    from: {speech}
    columns: {{text: words}}
    where:
      mos: {{min: 2.5}}          # from 1 to 5
      words_score: {{min: -1}}
      words_language: en       # that of the model of `times`
    features: [times]
  {name}:   # those whose words fit their audio: train on these
    from: {aligned}
    where: {{times_score: {{min: -2}}}}
    features: [times, fbank]
"""
_LONG_SECONDS = 60
_GROUPING = "shards_per_job: auto  # a job takes enough shards to be worth loading a model for\n"
_TEMPLATE = """\
# Plan:     featshard run {file} -n
# Run:      featshard run {file}
# On Slurm: featshard run {file} --profile slurm
output: results
shard_size: 1000      # items per tar
{grouping}on_error: fail        # or skip: leave bad items out, and list them

sources:
  # {found}
{sources}
features:
{features}
"""


def write_config(
    source: Path,
    file: Path,
    preset: str,
    root: Path | None,
    allow_commands: bool,
    encoding: str | None = None,
    further: Sequence[Path] = (),
) -> str:
    """Write `file`, and return what was found. `further` paths belong to the same source."""
    if file.exists():
        raise FeatshardError(f"{file} exists. Remove it, or choose another name with --output.")
    source = source.absolute()
    path = [str(one.absolute()) for one in (source, *further)] if further else str(source)
    given = {"root": root and str(root.absolute()), "allow_commands": allow_commands, "encoding": encoding}
    options = {key: value for key, value in given.items() if value}
    name = re.sub(r"[^A-Za-z0-9_-]+", "_", source.resolve().name.partition(".")[0]).lstrip("-")[:64]
    if further or globs.split(str(source))[1]:  # train-00000-of-00064, or train-*
        name = re.sub(r"[-_\d]+(of[-_\d]+)?$", "", name)
    name, settings = name or "corpus", parse(SourceSettings, {"path": path, **options}, "")
    with TemporaryDirectory() as no_store:
        parents = [Parent(str(store), store, allow_commands) for store in stores_at(settings, Path(no_store))]
        derivation = Derivation(parents, ()) if parents else None
        found = scan(name, settings, RunSettings(), Path(no_store), None, derivation=derivation)
    found.openable = sampling.openable(found.sample, row_groups=1)
    summary = _summary(found)
    features = []
    sources = (_RAW_SOURCES if preset == "raw" else _SOURCE).format(
        name=_key(name),
        speech=_key(f"{name[:40]}-speech"),
        aligned=_key(f"{name[:40]}-aligned"),
        path=_quoted(path),
        options="".join(f"\n    {key}: {_quoted(value)}" for key, value in options.items()),
    )
    for key, (purpose, lines) in PRESETS.items():
        if (key == "raw") != (preset == "raw"):  # its features go with its sources
            continue
        features += [f"  # {purpose}", *(f"  {'' if key == preset else '# '}{line}" for line in lines)]
    file.write_text(
        _TEMPLATE.format(
            file=re.sub(r"\s", " ", file.name),
            grouping=_GROUPING if any("model:" in line for line in PRESETS[preset][1]) else f"# {_GROUPING}",
            found=summary,
            sources=sources,
            features="\n".join(features),
        ),
        encoding="utf-8",
    )
    left_out = [f"warning: {plural(found.left_out.count, 'file')} left out:", found.left_out.lines()]
    return "\n".join(
        [
            f"{source}{f' and {len(further):,} more' if further else ''}: {summary}",
            *(f"  {line}" for line in found.account.lines()),
            *(left_out if found.left_out.count else []),
            *(f"warning: {note}" for note in found.notes),
            *_advice(found, preset),
            f"Wrote {file}, with {PRESETS[preset][0]}. Next: featshard run {file}",
        ]
    )


def _advice(found: Scan, preset: str) -> list[str]:
    if preset == "raw":
        own_text = "warning: `--preset raw` transcribes anew. To keep the corpus's text, see docs/raw.md."
        return [own_text] if found.account.with_text else []
    if found.account.with_text or found.seconds < _LONG_SECONDS * max(1, found.items):
        return []
    return ["These are long recordings with no text. `--preset raw` cuts, transcribes and filters them."]


def _key(name: str) -> str:
    return name if re.fullmatch(r"[a-z_][\w-]{5,}", name, re.I) else _quoted(name)  # not `no` or `007`


def _quoted(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _summary(found: Scan) -> str:
    layouts = [audio.stated_layout(item, found.source.root) for item in found.openable[:200]]
    rates, channels = (Counter(layout[axis] for layout in layouts if layout) for axis in (0, 1))
    return ", ".join(
        [
            f"format {found.format}",
            plural(found.items, "item"),
            found.describe_length(),
            _shares(rates, "Hz") or "unknown rate",
            "mono" if set(channels) == {1} else _shares(channels, "channels") or "unknown channels",
        ]
    )


def _shares(counts: Counter[int], unit: str) -> str:
    if len(counts) == 1:
        return f"{next(iter(counts))} {unit}"
    return " and ".join(
        f"{value} {unit} ({count / counts.total():.0%})" for value, count in counts.most_common()
    )
