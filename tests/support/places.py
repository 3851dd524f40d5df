"""A storage of each kind, which a test can open again from elsewhere."""

import os
from contextlib import ExitStack, closing
from itertools import repeat

import pytest

from ckptserver.config.settings import Settings
from ckptserver.daemon.opening import open_service
from tests.support.fleet.buckets import TestBucket
from tests.support.fleet.engines import CHOSEN


class Place:
    """`storage` is the one under test. `elsewhere` gives one that has none of its memory."""

    def __init__(self, folder, urls):
        self._folder, self._urls, self._stack = folder, urls, ExitStack()
        self.restart()

    def restart(self, spool="spool"):
        self._stack.close()
        self._url = next(self._urls)
        settings = Settings(spool=str(self._folder / spool), remote=self._url)
        self.storage = open_service(self._stack, settings, create=True).storage
        return self.storage

    def elsewhere(self):
        return self.restart(os.urandom(4).hex() if self._url else "spool")

    def close(self):
        self._stack.close()


@pytest.fixture(params=["spool", "memory", pytest.param(CHOSEN, marks=pytest.mark.slow)])
def place(request, tmp_path, monkeypatch):
    engine = request.getfixturevalue("engine") if request.param == CHOSEN else None
    urls = repeat(None) if request.param == "spool" else TestBucket(monkeypatch, engine).urls
    with closing(Place(tmp_path, urls)) as place:
        yield place
