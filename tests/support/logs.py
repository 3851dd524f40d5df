"""Catching what one module logs."""

from contextlib import contextmanager
from unittest import mock

import structlog
from structlog.testing import LogCapture


@contextmanager
def logged_by(module):
    """Unlike `capture_logs`, it works after another test has had the module's logger cached."""
    capture = LogCapture()
    log = structlog.wrap_logger(None, [capture], wrapper_class=structlog.BoundLogger)
    with mock.patch.object(module, "log", log):
        yield capture.entries
