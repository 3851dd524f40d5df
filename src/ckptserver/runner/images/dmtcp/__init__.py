"""DMTCP, a library that is loaded into the program, and so needs no privileges."""

from .engine import Dmtcp

__all__ = ["Dmtcp"]
