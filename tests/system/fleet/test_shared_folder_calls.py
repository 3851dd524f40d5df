"""Each system call of each write to a shared folder goes wrong in turn."""

import itertools
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from ckptserver.storage.bucket.bucket import Pauses
from ckptserver.storage.bucket.objects import root
from ckptserver.storage.bucket.objects.root import Root
from ckptserver.storage.bucket.objects.start import prepare
from tests.support.fleet import calls
from tests.support.fleet.objects import PACK, WRITES, chores_on, content, left_in, on

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("key", "old", "write", "new"), WRITES.values(), ids=WRITES)
@pytest.mark.parametrize("fault", [calls.resent, calls.stale, calls.killed])
def test_any_call_of_a_write_may_fail(tmp_path, monkeypatch, fault, key, old, write, new):
    monkeypatch.setattr(os, "fsync", lambda fd: None)
    monkeypatch.setattr(Pauses, "wait", lambda _: True)
    prepare(Root(str(tmp_path)), create=True)
    other, dies = on(tmp_path), fault is calls.killed
    for index in itertools.count():
        if old:
            other.put(key, old)
        strike = calls.Nth(index, fault, onwards=dies)
        with calls.intercepted(tmp_path, strike), suppress(calls.Killed):
            write(on(tmp_path, cached=True), key)
        found = content(other, key)
        assert found == new or (dies and found == old)
        top, name = key.split("/", 1)
        assert [each.name for each in other.objects(top)] == [name] * bool(found)

        chores_on(tmp_path).tidy(grace=-60)
        assert content(other, key) == found
        if found:
            assert sum(each.is_file() for each in left_in(tmp_path)) == (1 if key == PACK else 2)
            other.delete([key])
        assert not left_in(tmp_path)
        if not strike.struck:
            break
    assert index > 3


@pytest.mark.parametrize("stuck", ["/data/", ""], ids=["one slow pack", "every write"])
def test_only_a_probe_that_hangs_ends_the_wait_for_a_write(tmp_path, monkeypatch, stuck):
    prepare(Root(str(folder := tmp_path)), create=True)
    monkeypatch.setattr(root, "_SLOW_SECONDS", 0)
    bucket, entered, released = on(folder), threading.Event(), threading.Event()

    def hang(call, name, paths, changes):
        if name == "fsync" and stuck in paths[0]:
            entered.set()
            released.wait()
        return call()

    with calls.intercepted(folder, hang), ThreadPoolExecutor() as threads:
        try:
            writing = threads.submit(bucket.put, PACK, b"new")
            entered.wait()
            probing = threads.submit(bucket.get, "FORMAT")
            assert not stuck or probing.result() is None
            monkeypatch.setattr(root, "HUNG_SECONDS", 0)
            assert stuck or "does not answer" in str(writing.exception())
        finally:
            released.set()
    assert content(on(folder), PACK) == (b"new" if stuck else None)
