"""Exponential back-off."""

import os
from collections.abc import Iterator


def pauses(first: float, longest: float, jitter: bool = False) -> Iterator[float]:
    """Each is twice the last. Jitter keeps those who failed together from coming back together."""
    while True:
        yield first * (0.5 + os.urandom(1)[0] / 512) if jitter else first
        first = min(2 * first, longest)
