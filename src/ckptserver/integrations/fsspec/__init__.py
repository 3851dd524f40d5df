"""Checkpoints as a read-only fsspec file system, for `ckpt://` and `ckpts://`."""

from .filesystem import CkptFileSystem, CkptsFileSystem

__all__ = ["CkptFileSystem", "CkptsFileSystem"]
