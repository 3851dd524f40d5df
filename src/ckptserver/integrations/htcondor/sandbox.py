"""What HTCondor leaves around a plug-in: the ads of job and machine, tokens and the MANIFEST."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress

from ...config.classad import Ad, parse_lines, text_of
from ...model.paths import shown
from ...system.disk import durable

TOKEN_FILE = "ckpt.token"
_CREDENTIAL = "ckpt.use"
# The oldest release that was seen to give up a lost checkpoint. 23.9 asks for it without end.
_DISCARDS_SINCE = (25, 14)


def read_ad(path: str | None) -> Ad:
    """Empty if there is none: HTCondor may delete the file at any moment."""
    with suppress(OSError):
        return parse_lines(durable.read_file(path or os.devnull))
    return {}


def first_present(paths: Iterable[str]) -> str | None:
    return next(filter(os.path.lexists, paths), None)


def use_own_home() -> None:
    """A plug-in runs as the job's user, but with the daemon's HOME, where its token is not."""
    with suppress(KeyError, OSError):
        if os.stat(os.environ["HOME"]).st_uid == os.geteuid():
            return
    os.environ.pop("HOME", None)


class Sandbox:
    """The job's folder on the executing host, which is the current one."""

    def __init__(self) -> None:
        self._job = read_ad(os.environ.get("_CONDOR_JOB_AD"))
        self._machine = read_ad(os.environ.get("_CONDOR_MACHINE_AD"))
        self.job_id = text_of(self._job, "GlobalJobId").replace(b"#", b"_")
        """As it stands in a checkpoint's URL. Empty without the job's ad."""

    @property
    def token_file(self) -> str | None:
        credentials = os.environ.get("_CONDOR_CREDS")
        stored = [os.path.join(credentials, _CREDENTIAL)] if credentials else []
        return first_present([*stored, TOKEN_FILE])

    @property
    def attempt(self) -> int | None:
        """Grows each time that HTCondor places the job anew."""
        starts = self._job.get("numshadowstarts")
        return starts if type(starts) is int else None

    @property
    def discards_lost_checkpoints(self) -> bool:
        """It takes both hosts. The job's ad has the version of the one that submitted it."""
        texts = (text_of(ad, "CondorVersion") for ad in (self._job, self._machine))
        found = (re.search(rb"(\d{1,9})\.(\d{1,9})\.", text) for text in texts)
        versions = [(int(match[1]), int(match[2])) for match in found if match]
        return bool(versions) and min(versions) >= _DISCARDS_SINCE

    def owns(self, job: str) -> bool:
        """False for another job's checkpoint, which to this job is an ordinary input."""
        return not self.job_id or job.rpartition("/")[2] == shown(self.job_id)

    def expected_hashes(self, label: str) -> dict[bytes, str]:
        """The SHA-256 by path that HTCondor will demand of a restored checkpoint."""
        with suppress(OSError):
            manifest = durable.read_file(f"_condor_checkpoint_MANIFEST.{label}")
            lines = re.findall(rb"^([0-9a-f]{64}) \*(.+)$", manifest, re.MULTILINE)
            return {os.path.normpath(path): digest.decode() for digest, path in lines}
        return {}
