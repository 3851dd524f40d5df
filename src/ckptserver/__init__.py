"""The client library of ckptserver. The names in `__all__` are public, and nothing else is."""

from typing import TYPE_CHECKING

from ._version import __version__
from .client.api import Client
from .client.restore.checkpoint import Checkpoint
from .client.results import (
    CheckpointInfo,
    FileInfo,
    JobInfo,
    Progress,
    Restored,
    Run,
    RunInfo,
    Stored,
    TransferInfo,
)
from .client.store.upload import Upload
from .model.errors import (
    CheckpointError,
    Damaged,
    Denied,
    Finished,
    Incompatible,
    Invalid,
    NoSpace,
    NotFound,
    Superseded,
    Unavailable,
)

if TYPE_CHECKING:
    from .client.async_api import AsyncClient
    from .integrations.training.signals import listen_for_eviction
    from .runner.commit import commit
else:

    def __getattr__(name: str) -> object:
        # Every run of `ckpt` would pay for these imports.
        if name == "AsyncClient":
            from .client.async_api import AsyncClient

            return AsyncClient
        if name == "commit":
            from .runner.commit import commit

            return commit
        if name == "listen_for_eviction":
            from .integrations.training.signals import listen_for_eviction

            return listen_for_eviction
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


__all__ = [
    "AsyncClient",
    "Checkpoint",
    "CheckpointError",
    "CheckpointInfo",
    "Client",
    "Damaged",
    "Denied",
    "FileInfo",
    "Finished",
    "Incompatible",
    "Invalid",
    "JobInfo",
    "NoSpace",
    "NotFound",
    "Progress",
    "Restored",
    "Run",
    "RunInfo",
    "Stored",
    "Superseded",
    "TransferInfo",
    "Unavailable",
    "Upload",
    "__version__",
    "commit",
    "listen_for_eviction",
]
