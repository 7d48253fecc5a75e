"""What a job is asked to do. The plan writes these records, and the job needs neither it nor the config."""

from typing import Literal

import msgspec

Rule = Literal["extract", "extract_gpu", "repack", "compare"]


class TarSpec(msgspec.Struct, array_like=True, frozen=True):
    """One tar to make."""

    feature: str
    afresh: bool = False  # take no array that exists
    same_items: bool = False  # the tar may hold as it is: only its audio's root, size or time differs


class Needs(msgspec.Struct, array_like=True, frozen=True):
    """What a job of features that are made from others takes from elsewhere."""

    stored: tuple[str, ...] = ()  # features that it reads from tars, with their own inputs
    jobs: tuple[tuple[str, str], ...] = ()  # that write those tars in this run: first feature and name
    fits: tuple[str, ...] = ()


class JobSpec(msgspec.Struct, array_like=True):
    rule: Rule
    shards: dict[int, list[TarSpec]]
    threads: int = 1
    needs: Needs = Needs()

    @property
    def features(self) -> list[str]:
        return list({tar.feature: None for tars in self.shards.values() for tar in tars})

    @property
    def computes(self) -> bool:
        return self.rule in ("extract", "extract_gpu")
