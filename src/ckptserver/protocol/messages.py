"""The message types, and the error message."""

from ..model.errors import CheckpointError, failure
from ..model.fields import Fields, flag, required

FEATURES = ("zstd", "retain", "parts")
PLATFORM_KEYS = ("host", "os", "kernel", "arch", "libc", "client")

# Sent while a request is being served. They end nothing, and a client may ignore them.
NOTICES = ("queued", "progress")


def error_message(error: CheckpointError) -> Fields:
    return {"type": "error", "code": error.code, "message": str(error), "retry": error.retry}


def parse_error(message: Fields) -> CheckpointError:
    code, text = required(message, "code", str), required(message, "message", str)
    return failure(code, text, flag(message, "retry"))


def unexpected(message: Fields, wanted: str) -> CheckpointError:
    return failure("protocol", f"expected {wanted}, not the message {message['type'][:40]!r}")


def expect(message: Fields, kind: str) -> Fields:
    if message["type"] != kind:
        raise unexpected(message, repr(kind))
    return message
