"""The atheris target. An input's first byte picks the parser, and the next three the splits."""

import sys
import tarfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["ckptserver"]):
    from ckptserver.protocol import frames
    from tests.support.crash.parsers import CHECKS

FIXTURE = Path(__file__).parents[2] / "fixtures/spool-format-1.tar.gz"


def examples():
    message = frames.message_frame({"type": "list", "job": "alice/sim"})
    yield frames.MAGIC + message + frames.data_frame(b"block")
    with tarfile.open(FIXTURE) as spool:
        for member in spool:
            if member.name.endswith(("manifest.jsonl", "job.json")):
                *entries, last, _ = spool.extractfile(member).readlines()
                yield from (b"".join(entries), last)


def one_input(data):
    if len(data) >= 4:
        CHECKS[data[0] % len(CHECKS)](data[4:], data[1:4])


if __name__ == "__main__":
    for index, example in enumerate(examples()):
        for check in range(len(CHECKS)):
            Path(sys.argv[1], f"seed-{index}-{check}").write_bytes(
                bytes([check, 5, 40, 200]) + example
            )
    atheris.Setup(sys.argv, one_input)
    atheris.Fuzz()
