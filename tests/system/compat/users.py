"""Alice at her shell, and a tour of all that she can ask of a server."""

import itertools
import json
import os
import re

from tests.support.trees import MIB, contents, make_tree, noise, snapshot
from tests.system.compat.facts import shape
from tests.system.compat.versions import PROGRAMS


class User:
    """Takes turns among the versions, and among the servers, from one command to the next."""

    def __init__(self, versions, folder, addresses, token, env=()):
        folder.mkdir(exist_ok=True)
        self.folder, self.addresses, self.facts = folder, addresses, set()
        self.env = {"CKPT_TOKEN": token, "CKPT_TIMEOUT": "30s"} | dict(env)
        self._turns = itertools.cycle(itertools.product(range(len(addresses)), versions))

    def run(self, program, *arguments, env=(), **options):
        first, version = next(self._turns)
        servers = ",".join(self.addresses[first:] + self.addresses[:first])
        env = {"CKPT_SERVER": servers} | self.env | dict(env)
        env = {name: str(value) for name, value in env.items() if value is not None}
        return version.run(program, *arguments, env=env, **{"cwd": self.folder} | options)

    def ckpt(self, line, *more, **options):
        return self.run("ckpt", *line.split(), *more, **options)

    def json(self, line, *more, **options):
        value = json.loads(self.ckpt(f"{line} --json", *more, **options))
        self.facts.update(shape(f"ckpt {line}: JSON", value))
        return value

    def transfer(self, sandbox, url, names, *flags, **options):
        """Calls the HTCondor plug-in as a starter does."""
        (sandbox := self.folder / sandbox).mkdir(exist_ok=True)
        ads = (f'[ Url = "{url}/{name}"; LocalFileName = "{sandbox}/{name}" ]\n' for name in names)
        (asked := self.folder / "asked").write_text("".join(ads))
        (answered := self.folder / "answered").write_text("")
        files = ["-infile", asked, "-outfile", answered]
        self.run("ckpt-condor-plugin", *files, *flags, cwd=sandbox, **options)
        attributes = re.findall(r"(\w+) = ", answered.read_text())
        self.facts.update(f"the plug-in's answer has {name.lower()}" for name in attributes)


def make_state(root):
    """A folder with every kind of thing that a checkpoint keeps."""
    files = {"big": noise(3 * MIB + 1), "text": "line\n" * 50_000, "a b/größe%\udcff": "x", "0": ""}
    make_tree(root, files)
    (root / "text").chmod(0o750)
    (root / "link").symlink_to("text")
    (root / "empty").mkdir()
    with (root / "sparse").open("wb") as file:
        file.seek(4 * MIB)
        file.write(b"end")
    return root


def tour(user, parts=True):
    """It needs a server with no job, and a quota below 1 GiB."""
    make_tree(user.folder, {"rank0": "zero", "rank1": "one"})
    library = _library if parts else lambda user: _library(user, "no-parts")
    for stage in (_files, _streams, _parts, _runs, _refusals, _runner, _htcondor, library, _ends):
        if parts or stage is not _parts:
            stage(user)
    return user.facts


def _files(user):
    state = make_state(user.folder / "state")
    first = snapshot(state)
    stored = user.json("store sim state/. --label one --meta k=v --deadline 60s")
    assert (stored["job"], stored["number"], stored["files"]) == ("alice/sim", 1, 6)
    assert 3 * MIB < stored["bytes_transferred"] < 4 * MIB, "holes do not travel"
    with (state / "big").open("r+b") as file:
        file.write(b"changed")
    assert user.json("store sim state/.")["bytes_transferred"] == MIB, "one block has changed"
    assert user.json("restore sim --to back")["number"] == 2
    assert snapshot(user.folder / "back") == snapshot(state)
    (user.folder / "back/stray").touch()
    restored = user.json("restore sim --to back --label one --exact")
    assert (restored["meta"], restored["bytes_transferred"]) == ({"k": "v"}, MIB)
    assert snapshot(user.folder / "back") == first
    assert [each["label"] for each in user.json("ls sim")] == ["one", None]
    assert [each["state"] for each in user.json("verify sim")] == ["good", "good"]
    assert user.json("store text state/text --compress --no-delta")["bytes_transferred"] < 9999
    assert user.json("restore text --to unpacked --compress")["bytes_transferred"] < 9999
    assert contents(user.folder / "unpacked") == {"text": b"line\n" * 50_000}


def _streams(user):
    text = "stream\n" * 200_000
    user.json("store stream --name piped --size unknown", "-", input=text)
    assert user.ckpt("cat stream") == text
    user.json("store stream --name made --from-command", "--", "echo", "made")
    assert user.ckpt("cat stream made --number 2") == "made\n"


def _parts(user):
    assert user.json("store mpi rank0 --part 0/2 --label step")["number"] is None
    assert user.json("store mpi rank1 --part 1/2 --label step")["number"] == 1
    assert user.json("ls mpi")[0]["parts"] == 2
    assert [user.ckpt(f"cat mpi --part {rank}/2") for rank in (0, 1)] == ["zero", "one"]
    user.ckpt("restore mpi --to back", status=2)


def _runs(user):
    assert user.json("reject sim --number 2")["state"] == "rejected"
    assert user.json("start sim --key first")["resume_from"] == 1
    assert user.ckpt("start sim --key first") == "1\n"
    assert user.ckpt("start sim") == "2\n"
    user.ckpt("store sim rank0", env={"CKPT_RUN": 1, "CKPT_JOB": "sim"}, status=8)
    assert user.json("store sim rank0 --run 2 --require solver=1")["number"] == 3
    user.ckpt("restore sim --to back", status=10)
    assert user.json("finish sim --run 2")["state"] == "finished"
    user.ckpt("start sim", status=9)
    assert user.json("restore sim --to results --force")["finished"]
    assert [run["checkpoints"] for run in user.json("history sim")] == [[1, 2], [], [3]]
    assert user.json("start sim --reopen")["resume_from"] == 3


def _refusals(user):
    user.ckpt("store sim absent", status=1)
    user.ckpt("restore nothing --to back", status=3)
    user.ckpt("cat bob/sim", status=5)
    forged = user.env["CKPT_TOKEN"][:-64] + "0" * 64
    user.ckpt("cat sim", env={"CKPT_TOKEN": forged}, status=5)
    user.ckpt("store huge --name huge --size 1G -", status=6)


def _runner(user):
    script = """
        echo $CKPT_JOB $CKPT_RUN >> log
        ckpt commit --label step --meta k=v --json
        python -c 'import ckptserver; assert ckptserver.commit(label="library").number == 2'
        exit 42
    """
    printed = user.ckpt("run solver --dir work --append-only log -- sh -ec", script, status=42)
    user.facts.update(shape("ckpt commit: JSON", json.loads(printed)))
    flags = "--dir elsewhere --done-if log --exclude *.tmp --compress"
    assert user.ckpt(f"run solver {flags} -- cat log") == "alice/solver 1\n"
    assert [run["ending"] for run in user.json("history solver")] == ["failed", "finished"]


def _htcondor(user):
    described = user.run("ckpt-condor-plugin", "-classad").splitlines()
    user.facts.update(re.sub(r'"\d.*"', "VERSION", f"the plug-in: {line}") for line in described)
    files = {"a": b"12", "sub/b": noise(MIB + 1)}
    make_tree(user.folder / "slot1", files)
    prefix = f"ckpt://{user.addresses[0]}/alice"
    url = f"{prefix}/alice@ap_1.0_1798174396/0000"
    user.transfer("slot1", url, files, "-upload")
    user.transfer("slot2", url, files)
    assert contents(user.folder / "slot2") == files
    flags = ["-prefix", prefix, "-from", url, "-delete", "a", "-ignore-missing-files"]
    user.run("ckpt-condor-cleanup", *flags, "-jobad", os.devnull)
    user.transfer("slot3", url, files, status=3)


def _library(user, *flags):
    user.facts.update(json.loads(user.run("python", PROGRAMS / "library.py", "library", *flags)))


def _ends(user):
    assert user.json("status --owners")["owner"] == "alice"
    checks = json.loads(user.ckpt("doctor --since 1h --json"))
    # How a check turns out depends on the machine.
    checks["checks"] = [each | {"state": None} for each in checks["checks"]]
    user.facts.update(shape("ckpt doctor: JSON", checks))
    assert user.json("rm stream --number 1") == {"job": "alice/stream", "number": 1}
    user.json("rm text")
    jobs = {each["job"] for each in user.json("ls")}
    assert jobs >= {"alice/sim", "alice/stream"}
    assert "alice/text" not in jobs
    assert {each["job"] for each in user.json("rm --idle 0.001s --dry-run")} == jobs
