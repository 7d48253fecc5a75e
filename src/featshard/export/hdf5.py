"""One HDF5 file per feature with a dataset per item, and metadata, text and marks as JSON Lines."""

import itertools
import re
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import msgspec

from featshard.errors import plural
from featshard.export.output import name_of, shards, staged
from featshard.store import Store, reader_of
from featshard.util.extras import optional

_ATTRIBUTES = ("frame_shift", "hop", "sample_rate", "pad_value", "extractor")


def write(store: Store, out: Path, features: Sequence[str], overwrite: bool) -> list[str]:
    h5py = optional("h5py", "hdf5", "--format hdf5")
    listed = [name for name in features if not reader_of(store).layout(name).is_array]
    features = [name for name in features if name not in listed]
    names = ["items.jsonl", *(f"{name}.h5" for name in features)]
    escaped = 0
    with staged(out, "|".join(map(re.escape, names)), overwrite) as folder, ExitStack() as stack:
        listing = stack.enter_context((folder / names[0]).open("wb"))
        files = {name: stack.enter_context(h5py.File(folder / f"{name}.h5", "w")) for name in features}
        for name, file in files.items():
            entry = store.info["features"][name]
            file.attrs.update({key: entry[key] for key in _ATTRIBUTES if entry[key] is not None})
        for item in itertools.chain.from_iterable(shards(store)):
            key = name_of(item["id"])
            escaped += key != item["id"]
            for name, file in files.items():
                file.create_dataset(key, data=item[name], track_times=False)
            listing.write(msgspec.json.encode(item.metadata | {name: item[name] for name in listed}) + b"\n")
    notes = [f"{name} is in {names[0]}" for name in listed]
    return notes + [f"Percent-encoded {plural(escaped, 'id')} that HDF5 would take for paths"] * bool(escaped)
