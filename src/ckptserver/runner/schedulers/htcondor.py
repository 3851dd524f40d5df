"""HTCondor, which describes the job in an ad."""

import os
from collections.abc import Mapping

from ...config.classad import split_lines
from ...model.errors import local_failure
from ...system.disk import durable
from .base import Scheduler, default_name

_LAUNCH = ("qdate", "numshadowstarts")


def _as_named(value: bytes) -> str:
    """Stored jobs have names made from just this text, so its escapes must stay in it."""
    return "".join(os.fsdecode(value).splitlines()[:1]).strip().strip('"')


class HTCondor(Scheduler):
    def __init__(self, env: Mapping[str, str]) -> None:
        # Other indexes are those of the pilot that the job happens to run in.
        super().__init__({})
        path = env["_CONDOR_JOB_AD"]
        try:
            values = split_lines(durable.read_file(path))
        except OSError as error:
            raise local_failure("read HTCondor's job ad", path, error) from None
        ad = {name: _as_named(value) for name, value in values.items()}
        if ad.get("procid", "0") != "0" or ad.get("totalsubmitprocs", "1") != "1":
            self._tasks = [ad.get("procid", "0")]
            self.task = f".task{self._tasks[0]}"
        self.launch = " ".join(ad.get(name, "") for name in _LAUNCH)
        self.restarted = ad.get("numshadowstarts", "0") not in ("0", "1") or None
        # With file transfer the starter points Iwd at the sandbox, which changes with each run.
        origin = ad.get("origiwd") or ad.get("iwd", "")
        if origin == env.get("_CONDOR_SCRATCH_DIR"):
            origin = ""
        if "clusterid" in ad:
            schedd = ad.get("globaljobid", "").partition("#")[0]
            self.name = default_name("condor", schedd, ad["clusterid"], origin)
