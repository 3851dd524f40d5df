"""Here `bucket` is always on the real engine, and `join` starts the real command."""

import pytest

from tests.support.fleet.buckets import TestBucket
from tests.support.fleet.engine import S3Engine
from tests.support.fleet.fixtures import engine, own_cloud, shared_key  # noqa: F401
from tests.system.fleet.gateway import Gateway


@pytest.fixture
def bucket(monkeypatch, engine):  # noqa: F811
    return TestBucket(monkeypatch, engine)


@pytest.fixture
def s3_engine(engine):  # noqa: F811
    if not isinstance(engine, S3Engine):
        pytest.skip("this engine does not speak S3")
    return engine


@pytest.fixture
def gateway(s3_engine):
    with Gateway(s3_engine) as gateway:
        yield gateway


@pytest.fixture
def join(spawn, bucket, shared_key):  # noqa: F811
    def join(*flags, **how):
        server = spawn("--remote", next(bucket.urls), "--key-file", shared_key, *flags, **how)
        (server.spool / "key").symlink_to(shared_key)
        return server

    return join
