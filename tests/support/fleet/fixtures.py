import os
import shutil

import pytest

from ckptserver.daemon.auth.keyring import KeyFile
from tests.support.fleet.buckets import NOWHERE, TestBucket
from tests.support.fleet.engines import CHOSEN, ENGINES


@pytest.fixture(autouse=True)
def own_cloud(monkeypatch):
    """No test sees the account, the endpoint or the proxy of whoever runs it."""
    for name in list(os.environ):
        if name.startswith("AWS_") or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    for name, value in NOWHERE.items():
        monkeypatch.setenv(name, value)


@pytest.fixture(scope="session")
def engine(tmp_path_factory):
    """The one that ENGINE names. It serves the whole run."""
    with ENGINES[CHOSEN](folder := tmp_path_factory.mktemp("engine")) as engine:
        yield engine
    shutil.rmtree(folder)


@pytest.fixture(params=["memory", pytest.param(CHOSEN, marks=pytest.mark.slow)])
def bucket(request, monkeypatch):
    real = request.param != "memory"
    return TestBucket(monkeypatch, request.getfixturevalue("engine") if real else None)


@pytest.fixture
def shared_key(tmp_path):
    KeyFile(path := str(tmp_path / "fleet.key"))
    return path


@pytest.fixture
def join(serve, bucket, shared_key):
    """Starts one more server on the bucket."""

    def join(*flags):
        server = serve("--remote", next(bucket.urls), "--key-file", shared_key, *flags)
        (server.spool / "key").symlink_to(shared_key)  # where the harness takes tokens from
        return server

    return join
