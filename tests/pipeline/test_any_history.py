"""After any edits, failures and kills, a store reads whole and equals a fresh one.

Nothing is computed twice, and the plan's counts are those of the run.
"""

import io
import json
import os
import random
import re
import shutil
import tarfile
from contextlib import suppress

import numpy as np
import pytest
import soundfile
from finished import build_and_die, computed, read_whole
from helpers import RATE, assert_tidy, speech

from featshard import FeatshardError
from featshard.format.tar import Tar, locate
from featshard.runs import direct
from featshard.runs.prune import prune

STEPS = 20
# An array is a checksum of the audio, and then all else that decides it. Only a redo follows the `epoch`.
CODE = """
import pathlib, zlib
import numpy as np
HERE = pathlib.Path(__file__).parent

class Logged:
    sample_rate = 16000

    def __init__(self, tag, table, data, log):
        self.tag, self.table, self.data, self.log = tag, table, data, log

    def load(self, device):
        from helper import NUMBER
        first = next(iter(self.table.values()))
        self.values = [self.tag, NUMBER, int((HERE / self.data).read_text()), first > 9]
        epoch = HERE / f"epoch-{'-'.join(str(int(value)) for value in self.values)}"
        self.values.append(int(epoch.read_text()) if epoch.exists() else 0)

    def __call__(self, waves):
        sums = [zlib.crc32(wave.tobytes()) for wave in waves]
        if (HERE / f"break-{self.tag}").exists() and any(one % 3 == 0 for one in sums):
            raise RuntimeError("broken")
        arrays = [np.array([*divmod(one, 1 << 16), *self.values], "float32") for one in sums]
        with (HERE / self.log).open("a") as file:
            file.writelines(f"{array.tobytes().hex()}\\n" for array in arrays)
        return arrays
"""
TABLES = [{"z": 1, "a": float("inf")}, {"a": float("inf"), "z": 1}]


def logged(tag, table=0):
    return {"extractor": "logged:Logged", "tag": tag, "table": TABLES[table], "data": "data", "log": "calls"}


def values_in(call):
    return np.frombuffer(bytes.fromhex(call), "float32")[2:].astype(int).tolist()


class History:
    def __init__(self, project, seed):
        self.project, self.random, self.output = project, random.Random(seed), project.folder / "results"
        project.add(9, seconds=0.1).config |= {"shard_size": 3, "max_skipped": 0.3}
        project.config["sources"]["train"] = self.source = {"path": "train.jsonl"}
        project.config["features"] = self.features = {"a": logged(1), "b": logged(2)}
        if seed % 2:
            self.features["mix"] = {"extractor": "fbank", "bins": 4, "source_feats": True}
        (project.folder / "logged.py").write_text(CODE)
        self.removed, self.broken, self.finished, self.fresh = [], {}, set(), 1000
        self.seen, self.being_redone, self.is_edited = None, set(), True
        self.edit_helper()
        self.edit_data()

    def names(self):
        return sorted(self.features.keys() - {"mix"})

    def row(self):
        return self.random.choice(self.project.rows)

    def audio(self):
        return self.random.choice(sorted((self.project.folder / "audio").iterdir()))

    def edit_helper(self):
        self.helper = self.random.randrange(3)
        (self.project.folder / "helper.py").write_text(f"NUMBER = {self.helper}  # {self.random.random()}")

    def edit_data(self):
        self.data = self.random.randrange(3)
        (self.project.folder / "data").write_text(str(self.data))

    def edit_options(self):
        self.features[self.random.choice(self.names())]["table"] = self.random.choice(TABLES)

    def edit_mixture(self):
        self.fresh += 1
        mixtures = [row for row in self.project.rows if "sources" in row]
        if not mixtures or self.random.random() < 0.3:
            parts = [{"id": name, "audio": f"audio/{self.audio().name}"} for name in "xy"]
            mixtures = [{"id": f"m{self.fresh}", "text": "", "sources": parts}]
            self.project.rows += mixtures
        self.random.choice(mixtures)["sources"][1]["offset"] = (self.fresh - 999) / 1000

    def edit_paths(self):
        if not (path := self.project.folder / "more.jsonl").exists():
            rows = self.project.add(3, seconds=0.1).rows
            path.write_text("".join(json.dumps(rows.pop()) + "\n" for _ in range(3)))
        self.source["path"] = self.random.choice(["train.jsonl", ["train.jsonl", "more.jsonl"]])

    def edit_limit(self):
        self.source["limit"] = self.random.choice([None, None, 5])

    def edit_add(self):
        self.project.add(self.random.randint(1, 4), seconds=0.1)

    def edit_remove(self):
        for _ in range(min(self.random.randint(1, 5), len(self.project.rows) - 4)):
            self.project.rows.remove(row := self.row())
            self.removed.append(row)

    def edit_put_back(self):
        self.project.rows += self.removed
        self.removed = []

    def edit_text(self):
        self.row()["text"] += " and more"

    def edit_id(self):
        self.row()["id"] += "x"

    def edit_audio(self):
        self.fresh += 1
        soundfile.write(path := self.audio(), speech(0.1, self.fresh), RATE)
        self.broken.pop(path, None)

    def edit_touch(self):
        for path in (self.project.folder / "audio").iterdir():
            os.utime(path, (self.fresh, self.fresh))
        self.fresh += 1

    def edit_root(self):
        self.fresh += 1
        (root := self.project.folder / f"root{self.fresh}").mkdir()
        (root / "audio").symlink_to(self.project.folder / "audio")
        self.source["root"] = str(root)

    def edit_corrupt(self):
        path = self.audio()
        self.broken.setdefault(path, path.read_bytes())
        path.write_bytes(b"no audio")

    def edit_break_extractor(self):
        (self.project.folder / f"break-{self.random.randint(1, 4)}").touch()

    def edit_repair(self):
        while self.broken:
            path, data = self.broken.popitem()
            path.write_bytes(data)
        for path in self.project.folder.glob("break-*"):
            path.unlink()

    def edit_on_error(self):
        self.project.config["on_error"] = self.random.choice(["skip", "fail"])

    def edit_setting(self):
        unused = {1, 2, 3, 4} - {self.features[name]["tag"] for name in self.names()}
        self.features[self.random.choice("abc")] = logged(self.random.choice(sorted(unused)))

    def edit_drop_feature(self):
        if len(self.names()) > 1:
            del self.features[self.random.choice(self.names())]

    def edit_rename_feature(self):
        if unused := sorted(set("abc") - set(self.features)):
            self.features[unused[0]] = self.features.pop(self.random.choice(self.names()))

    def edit_sharding(self):
        self.project.config["shard_size"] = self.random.choice([2, 3, 5])
        self.source["shuffle"] = self.random.randrange(2)

    def ask_for_a_redo(self):
        """Change what no recipe covers. Return the values of the new arrays, and a way to take it back."""
        self.project.config["redo"] = name = self.random.choice(self.names())
        own = self.features[name]
        values = (own["tag"], self.helper, self.data, int(next(iter(own["table"])) == "a"))
        path = self.project.folder / f"epoch-{'-'.join(map(str, values))}"
        before = int(path.read_text()) if path.exists() else 0
        path.write_text(str(before + 1))
        self.being_redone.add(values)
        self.is_edited = True
        return [*values, before + 1], lambda: path.write_text(str(before))

    def run(self, how=None):
        how = how or self.random.choice(["whole", "whole", "whole", "only", "killed", "killed", "redo"])
        new, take_back = self.ask_for_a_redo() if how == "redo" else (None, None)
        how = self.random.choice(["whole", "killed"]) if how == "redo" else how
        print(how, self.project.config.get("redo"))
        if how == "only":
            self.project.config["only"] = self.random.choice(self.names())
        succeeded, before = False, self.seen
        with suppress(FeatshardError):
            if how == "killed":
                build_and_die(self.project, self.random.randrange(120))
            else:
                print(plan := self.project.forecast())
                direct.build(self.project.settings())
                succeeded = how == "whole"
        self.project.config.pop("only", None)
        self.project.config.pop("redo", None)
        calls = computed(self.project)
        if new and how == "killed" and new not in map(values_in, calls):  # it may never have heard of it
            take_back()
        self.check(calls, may_change=succeeded or how != "whole")
        if succeeded:
            self.check_plan(plan, calls, before or {})
            if self.is_edited or self.seen != before:
                self.check_against_a_fresh_run()
            self.being_redone, self.is_edited = set(), False
        return succeeded

    def check_plan(self, plan, calls, before):
        """An item that is skipped is one of those to compute, and gives no array."""
        if "not known yet" in plan or "if the audio is the same" in plan or self.broken:
            return
        leaving = 0
        for name in self.names():
            line = re.search(rf"^ +{name}: (.*)", plan, re.M)[1]
            own = [call for call in calls if values_in(call)[0] == self.features[name]["tag"]]
            assert count(r"(\d+) arrays? to compute", line) == len(own)
            shards = re.findall(r"#([\d, -]+):", line)
            numbers = [(int(a), int(b or a)) for a, b in re.findall(r"(\d+)(?:-(\d+))?", " ".join(shards))]
            written = [n for first, last in numbers for n in range(first, last + 1)]
            arrays = sum(Tar(locate(self.project.store_path / name, n)).summary.items for n in written)
            assert count(r"(\d+) arrays? reused", line) == arrays - len(own)
            staying = {item[name] for item in self.seen.values()} - set(map(bytes.fromhex, own))
            leaving += sum(item[name] not in staying for item in before.values() if name in item)
        if "mix" not in self.features:
            assert count(r"leaving the store: .* and (\d+) array", plan) == leaving

    def check_against_a_fresh_run(self):
        self.project.config["output"] = "fresh"
        assert read_whole(self.project.build()) == self.seen
        self.project.config["output"] = "results"
        shutil.rmtree(self.project.folder / "fresh")
        computed(self.project)

    def check(self, calls, may_change):
        once = [call for call in calls if tuple(values_in(call)[:-1]) not in self.being_redone]
        assert not self.finished & set(once)
        for path in self.output.rglob("*.tar"):
            with tarfile.open(path) as tar:
                members = [tar.extractfile(m).read() for m in tar if m.name.endswith(".npy")]
            self.finished |= {np.load(io.BytesIO(data)).tobytes().hex() for data in members}
        if self.seen or (self.project.store_path / "dataset.yaml").exists():
            now = read_whole(self.project.store_path)
            assert may_change or now == self.seen
            self.seen = now


def count(pattern, text):
    return sum(map(int, re.findall(pattern, text)))


@pytest.mark.parametrize("seed", range(int(os.environ.get("FEATSHARD_HISTORIES", 4))))
def test_any_history_ends_as_a_fresh_run_would(project, seed):
    history = History(project, seed)
    edits = sorted(name for name in vars(History) if name.startswith("edit_")) + ["edit_repair"] * 2
    for _ in range(STEPS):
        for name in history.random.choices(edits, k=history.random.randint(0, 2)):
            print(name)
            getattr(history, name)()
            history.is_edited = True
        history.run()
    history.edit_repair()
    history.is_edited = True
    assert history.run("whole")
    assert project.plan() == {}
    prune(project.settings(), dry=False)
    assert_tidy(project)
    assert read_whole(project.store_path) == history.seen
