from tests.support.fleet.fixtures import bucket, engine, join, own_cloud, shared_key  # noqa: F401
