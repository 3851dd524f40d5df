"""ckptserver, and the tools that a site would use instead."""

from .base import Contender
from .ckpt import Ckpt
from .disk import Fio
from .minio import Minio
from .nginx import Nginx
from .rsync import Rsync, RsyncThenSync

__all__ = ["Ckpt", "Contender", "Fio", "Minio", "Nginx", "Rsync", "RsyncThenSync"]
