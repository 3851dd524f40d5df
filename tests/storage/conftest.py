from tests.support.fleet.fixtures import bucket, engine, join, own_cloud, shared_key  # noqa: F401
from tests.support.places import place  # noqa: F401
from tests.support.races import storages  # noqa: F401
