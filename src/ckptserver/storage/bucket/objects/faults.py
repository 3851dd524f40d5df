"""What can be wrong with a shared folder, beyond a call that fails."""

from ..backend import Fault


class Missing(Fault):
    def __init__(self) -> None:
        super().__init__("its folder has gone; is the file system mounted?")


class Broken(Fault):
    """One object cannot be read. Only the log may show its path."""

    def __init__(self, what: str, path: str) -> None:
        super().__init__(f"{what}; see the server's log")
        self.what = what
        self.path = path


class Unsafe(Broken):
    """The file system has broken a rule that swaps rest on, so the server stops using it."""
