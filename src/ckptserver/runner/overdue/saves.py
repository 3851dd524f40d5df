"""What has become of a run's saves. The threads that store write it, and the alarm reads it."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from ...client.net.retry import OnProgress
from ...client.results import Progress
from ...model.errors import CheckpointError


class Saves:
    def __init__(self) -> None:
        self.stored_ns = time.time_ns()
        """A file that has changed after this is in no checkpoint."""
        self.began: float | None = None
        """Of the store that is under way."""
        self.progress: Progress | None = None
        self.error: str | None = None
        """Why the latest save has not been stored."""
        self.missed: str | None = None
        """Why --watch has seen no save, if the watcher can tell."""
        self.unanswered: str | None = None
        """Why asking has brought no save."""

    def failed(self, error: CheckpointError) -> None:
        self.error = str(error)

    @contextmanager
    def storing(self, on_progress: OnProgress) -> Iterator[OnProgress]:
        def note(progress: Progress) -> None:
            self.progress, self.error = progress, progress.error or self.error
            on_progress(progress)

        began_ns, self.began = time.time_ns(), time.monotonic()
        try:
            yield note
            self.stored_ns, self.error = began_ns, None
        except CheckpointError as error:
            self.failed(error)
            raise
        finally:
            self.began = self.progress = None
