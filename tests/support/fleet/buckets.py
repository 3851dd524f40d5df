"""The buckets that tests use: one in memory, and a prefix of the real engine's."""

import json
import os
from contextlib import suppress

from obstore.exceptions import GenericError
from obstore.store import MemoryStore

from ckptserver.storage.bucket import s3 as bucket
from tests.support.fleet.engine import BUCKET

# Should anything reach for a real client, it stays on this machine.
NOWHERE = {
    "AWS_ENDPOINT_URL": "http://127.0.0.1:1",
    "AWS_ACCESS_KEY_ID": "none",
    "AWS_SECRET_ACCESS_KEY": "none",
}


class Faulty:
    """Passes each call to a store. `around` may stand in its way, or follow it."""

    def __init__(self, store):
        self._store = store
        self.around = lambda call, method, key, options: call()

    def __getattr__(self, method):
        def called(key, *arguments, **options):
            def call():
                # A store in memory would keep the very buffer, which its sender uses again.
                return getattr(self._store, method)(key, *map(bytes, arguments), **options)

            return self.around(call, method, key, options)

        return called

    def cut_off(self):
        def refuse(*_):
            raise GenericError("HTTP error: error sending request")

        self.around = refuse

    def mend(self):
        self.around = lambda call, *_: call()


class TestBucket:
    """`store` is the test's own way in. Servers go through `faults`."""

    __test__ = False

    def __init__(self, monkeypatch, engine=None):
        self.url = f"s3://{BUCKET}/tests/{os.urandom(6).hex()}"
        for name, value in (engine.env() if engine else NOWHERE).items():
            monkeypatch.setenv(name, value)
        self.store = bucket.connect(self.url, 60)._store if engine else MemoryStore()
        self.faults = Faulty(self.store)
        monkeypatch.setattr(bucket, "S3Store", lambda *_, **__: self.faults)

    def names(self, folder=""):
        return sorted(each["path"] for each in self.store.list(folder).collect())

    def read(self, key):
        return bytes(self.store.get(key).bytes())

    def data_ids(self):
        return {key.split("/")[3] for key in self.names("data")}

    def newest(self, name):
        """The key of an object of the only job's newest checkpoint."""
        [key] = self.names("jobs")
        data_id = json.loads(self.read(key).splitlines()[0])["checkpoints"][-1]["data"][0]
        return f"data/{key.removeprefix('jobs/')}/{data_id}/{name}"

    def empty(self):
        with suppress(FileNotFoundError):
            self.store.delete(self.names())
