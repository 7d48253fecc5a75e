import multiprocessing

import pytest

from featshard.extractors.librosa_import import alone_until_done_once

FORK = multiprocessing.get_context("fork")


def another_gets_in(lock, seconds):
    inside = FORK.Event()

    def enter():
        with alone_until_done_once(lock):
            inside.set()

    (other := FORK.Process(target=enter)).start()
    try:
        return inside.wait(seconds)
    finally:
        other.kill()


def test_others_wait_for_the_first_that_comes_through_and_for_no_later_one(tmp_path):
    lock = tmp_path / "cache/it.lock"
    with pytest.raises(MemoryError), alone_until_done_once(lock):
        raise MemoryError
    with alone_until_done_once(lock):
        assert not another_gets_in(lock, 0.5)
    with alone_until_done_once(lock):
        assert another_gets_in(lock, 60)


def test_a_home_that_cannot_be_written_stops_no_job(tmp_path):
    (tmp_path / "home").touch()
    assert another_gets_in(tmp_path / "home/cache/it.lock", 60)
