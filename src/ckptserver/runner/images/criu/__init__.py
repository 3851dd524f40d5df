"""The engine CRIU."""

from .engine import Criu

__all__ = ["Criu"]
