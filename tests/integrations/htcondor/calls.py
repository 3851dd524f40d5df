"""Calling the plug-ins as HTCondor does, in this process."""

import itertools
import os
import sys
from contextlib import chdir
from typing import NamedTuple
from unittest import mock

from ckptserver.cli import htcondor
from ckptserver.config.classad import parse_ads, unparse
from tests.support.trees import make_tree

JOB_ID = "alice@ap_1.0_1798174396"
JOB = f"alice/{JOB_ID}"
RESERVED = b" " * 19264
OLD, NEW = "23.9.6", "25.14.1"


class Outcome(NamedTuple):
    status: int
    ads: list

    @property
    def successes(self):
        return [ad["transfersuccess"] for ad in self.ads]

    @property
    def error(self):
        [text] = {ad["transfererror"] for ad in self.ads if not ad["transfersuccess"]}
        return text.decode()


def call(command, *arguments, env=()):
    argv = ["-", *map(str, arguments)]
    with mock.patch.object(sys, "argv", argv), mock.patch.dict(os.environ, env):
        return command()


class Starter:
    """One sandbox on an executing host. The token is in the daemon's environment."""

    _numbers = itertools.count()

    def __init__(self, tmp_path, address, token, ap=NEW, ep=NEW, attempt=None):
        self.outside = tmp_path / f"slot{next(self._numbers)}"
        self.sandbox = self.outside / "sandbox"
        self.sandbox.mkdir(parents=True)
        self.destination = f"ckpt://{address}/alice"
        self.env = {"CKPT_TOKEN": token, "CKPT_TIMEOUT": "20s"}
        job = f'GlobalJobId = "alice@ap#1.0#1798174396"\nNumShadowStarts = {attempt}\n'
        for variable, version, text in (("JOB", ap, job), ("MACHINE", ep, "")):
            if version:
                ad = self.outside / variable
                ad.write_text(f'{text}CondorVersion = "$CondorVersion: {version} 2026-01-01 $"\n')
                self.env[f"_CONDOR_{variable}_AD"] = str(ad)

    def checkpoint_files(self, label, names):
        return [(f"{self.destination}/{JOB_ID}/{label}/{name}", name) for name in names]

    def prepare(self, files, *flags):
        """The arguments of a call for these pairs of a URL and a name in the sandbox."""
        ads = ({"Url": url, "LocalFileName": f"{self.sandbox}/{name}"} for url, name in files)
        (self.outside / "in").write_bytes(b"".join(map(unparse, ads)))
        (self.outside / "out").write_bytes(RESERVED)
        return ["-infile", self.outside / "in", "-outfile", self.outside / "out", *flags]

    def outcome(self, status):
        return Outcome(status, parse_ads((self.outside / "out").read_bytes()))

    def run(self, arguments):
        with chdir(self.sandbox):
            return self.outcome(call(htcondor.plugin, *arguments, env=self.env))

    def transfer(self, files, *flags):
        return self.run(self.prepare(files, *flags))

    def upload(self, label, files):
        make_tree(self.sandbox, files)
        return self.transfer(self.checkpoint_files(label, files), "-upload")

    def download(self, label, names):
        return self.transfer(self.checkpoint_files(label, names))

    def clean_up(self, label, *more):
        url = f"{self.destination}/{JOB_ID}/{label}"
        arguments = ["-prefix", self.destination, "-from", url, "-delete", "-a", *more]
        return call(htcondor.cleanup, *arguments, env=self.env)

    def impatient(self):
        self.env["CKPT_TIMEOUT"] = "0.1s"
        return self


def labels(client):
    return [each.label for each in client.list(JOB)]


def stored_file(server, number, name):
    [path] = server.spool.glob(f"jobs/alice/*/{number:06}/{name}")
    return path
