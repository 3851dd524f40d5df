"""What the tests need of anything that keeps a fleet's objects."""

import os
import socket
from abc import ABC, abstractmethod
from contextlib import ExitStack
from typing import Self

BUCKET = "ckpt"
HOST = "127.0.0.1"


class Engine(ABC):
    """As a context manager, it runs."""

    @abstractmethod
    def url(self, prefix: str, server: int = 0) -> str:
        """The `--remote` of a place that is ready for a store. Servers may each have their own."""

    def env(self) -> dict[str, str]:
        """The variables that a server needs."""
        return {}

    @abstractmethod
    def start(self) -> None:
        """After `stop`, it comes back at the same place and with the same data."""

    @abstractmethod
    def stop(self) -> None:
        """Servers can reach it no longer."""

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()


class S3Engine(Engine):
    """On loopback, with one bucket and a key of its own."""

    def __init__(self, port: int) -> None:
        self.port = port
        self.account, self.secret = "fleet", os.urandom(16).hex()

    def url(self, prefix: str, server: int = 0) -> str:
        return f"s3://{BUCKET}/{prefix}"

    def env(self, port: int | None = None) -> dict[str, str]:
        """What an S3 client needs to reach it, directly or through another port."""
        return {
            "AWS_ENDPOINT_URL": f"http://{HOST}:{port or self.port}",
            "AWS_REGION": "us-east-1",
            "AWS_ACCESS_KEY_ID": self.account,
            "AWS_SECRET_ACCESS_KEY": self.secret,
        }


def free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server((HOST, 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in sockets]
