"""The buckets that tests use: one in memory, and a prefix of a real engine's."""

import json
import os
from contextlib import suppress
from functools import partial
from itertools import count

from obstore.store import MemoryStore

from ckptserver.storage.bucket import opening
from ckptserver.storage.bucket.backend import Transient
from ckptserver.storage.bucket.s3 import S3
from tests.support.fleet.engine import BUCKET

_CONNECT = opening.connect
# Should anything reach for a real client, it stays on this machine.
NOWHERE = {
    "AWS_ENDPOINT_URL": "http://127.0.0.1:1",
    "AWS_ACCESS_KEY_ID": "none",
    "AWS_SECRET_ACCESS_KEY": "none",
}


class Faults:
    """`around(call, method, key, options)` may stand in the way of a back end's call, or follow it.

    A swap shows as a `put` with the options `etag` and `content`.
    """

    def __init__(self):
        self.mend()

    def cut_off(self):
        def refuse(*_):
            raise Transient("the connection was refused")

        self.around = refuse

    def mend(self):
        self.around = lambda call, *_: call()


class _Faulty:
    def __init__(self, backend, faults):
        self._backend, self._faults = backend, faults

    def __getattr__(self, method):
        def called(key, *rest):
            call = partial(getattr(self._backend, method), key, *rest)
            return self._faults.around(call, method, key, {})

        return called

    def swap(self, key, content, etag):
        def call():
            if not self._backend.swap(key, content, etag):
                raise _Lost

        with suppress(_Lost):
            self._faults.around(call, "put", key, {"etag": etag, "content": content})
            return True
        return False


class _Lost(Exception):
    """Another writer came first."""


class _Memory(S3):
    def put(self, key, content):
        super().put(key, bytes(content))  # it would keep the very buffer, which is used again


class TestBucket:
    """`store` is the test's own back end. Servers in this process go through `faults`."""

    __test__ = False

    def __init__(self, monkeypatch, engine=None):
        prefix, memory = f"tests/{os.urandom(6).hex()}", _Memory(MemoryStore())
        self.url = engine.url(prefix) if engine else f"s3://{BUCKET}/{prefix}"
        self.urls = (engine.url(prefix, each) if engine else self.url for each in count())
        """One for each server in turn."""
        for name, value in (NOWHERE | (engine.env() if engine else {})).items():
            monkeypatch.setenv(name, value)
        connect = _CONNECT if engine else lambda *_: memory
        self.store, self.faults = connect(self.url, 60), Faults()
        monkeypatch.setattr(opening, "connect", lambda *to: _Faulty(connect(*to), self.faults))

    def names(self, folder=""):
        return sorted(os.path.join(folder, each.name) for each in self.store.objects(folder, None))

    def read(self, key):
        return self.store.get(key).content

    def data_ids(self):
        return {key.split("/")[3] for key in self.names("data")}

    def newest(self, name):
        """The key of an object of the only job's newest checkpoint."""
        [key] = self.names("jobs")
        data_id = json.loads(self.read(key).splitlines()[0])["checkpoints"][-1]["data"][0]
        return f"data/{key.removeprefix('jobs/')}/{data_id}/{name}"

    def empty(self):
        self.store.delete(self.names())
