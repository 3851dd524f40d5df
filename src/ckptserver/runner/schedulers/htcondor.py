"""HTCondor, which describes the job in an ad."""

import os
from collections.abc import Mapping

from ...model.errors import local_failure
from ...system.disk import durable
from .base import Scheduler, default_name


class HTCondor(Scheduler):
    def __init__(self, env: Mapping[str, str]) -> None:
        path = env["_CONDOR_JOB_AD"]
        try:
            text = os.fsdecode(durable.read_file(path))
        except OSError as error:
            raise local_failure("read HTCondor's job ad", path, error) from None
        pairs = (line.partition("=") for line in text.splitlines())
        ad = {key.strip().lower(): value.strip().strip('"') for key, _, value in pairs}
        if ad.get("procid", "0") != "0" or ad.get("totalsubmitprocs", "1") != "1":
            self.task = f".task{ad.get('procid', '0')}"
        # With file transfer the starter points Iwd at the sandbox, which changes with each run.
        origin = ad.get("origiwd") or ad.get("iwd", "")
        if origin == env.get("_CONDOR_SCRATCH_DIR"):
            origin = ""
        if "clusterid" in ad:
            schedd = ad.get("globaljobid", "").partition("#")[0]
            self.name = default_name("condor", schedd, ad["clusterid"], origin)
