"""PyTorch's distributed checkpoints, straight to and from the server. This module is public."""

from .reader import Reader
from .writer import Writer

__all__ = ["Reader", "Writer"]
