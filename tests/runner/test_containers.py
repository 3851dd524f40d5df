"""`ckpt run` and `ckpt commit` on the two sides of a container's wall."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from ckptserver import CheckpointError
from ckptserver.runner.commit_files import CommitFiles, call_through
from tests.support.programs import ends_with
from tests.support.servers import BIN, eventually, run_ckpt

# With another name, the socket is as unreachable as from another network namespace.
WALLED = 'CKPT_RUN_SOCKET="x$CKPT_RUN_SOCKET"'


def unshare(flags):
    command = f"unshare --map-root-user {flags}"
    if subprocess.run(f"{command} true", shell=True, capture_output=True).returncode:
        pytest.skip("this user may not make namespaces")
    return command


def test_commit_needs_no_socket_and_leaves_nothing_in_a_folder_of_any_name(runs):
    folder = runs.root / ("é %" * 50) / os.fsdecode(b"\xff")
    job = f"echo 1 > step; (cd /; {WALLED} ckpt commit --label one); say $(ls -A); exit 1"
    process = runs.start(job, folder=folder, errors="replace")
    ends_with(process, 1)
    assert runs.said()[0].replace(".ckpt-run ", "") == "step"
    assert (runs.stored(), runs.client.list("sim")[0].label) == ({"step": "1\n"}, "one")


def test_commit_works_in_a_container_that_has_the_folder_elsewhere(runs):
    (runs.root / "a b").mkdir()
    inside = 'mount --bind . "../a b" && mount -t tmpfs none $PWD && cd / && ckpt commit'
    runs.run(f"echo 1 > step; {unshare('--net --mount')} sh -c '{inside}' && exit 3", status=3)
    assert runs.stored() == {"step": "1\n"}


def test_commit_fails_at_once_when_the_run_has_ended(runs):
    runs.run('say "$CKPT_RUN_SOCKET"; exit 1', status=1)
    assert run_ckpt("commit", env={"CKPT_RUN_SOCKET": runs.said()[0]}).returncode == 4
    assert not (runs.folder / ".ckpt-commits").exists()


def test_the_first_releases_commit_is_understood(runs):
    code = """import os
from ckptserver.runner.commit import call
name, _, run = os.environ["CKPT_RUN_SOCKET"].partition("/")
print(call(name, dict(type="commit", run=run, label=None, meta={}))["number"])"""
    runs.run(f"echo 1 > step; say $({sys.executable} -c '{code}')")
    assert runs.said() == ["1"]


def test_a_request_counts_only_from_the_jobs_user_and_while_its_caller_waits(tmp_path, monkeypatch):
    place = os.fsencode(tmp_path)
    files, callers = CommitFiles(place, 1), []
    (tmp_path / ".ckpt-commits").mkdir()
    (tmp_path / ".ckpt-commits" / str(1 << 61)).write_text('"of a killed caller"\n')
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(call_through, place, 1, json.dumps("mine").encode())
        eventually(lambda: callers.extend(files.callers()) or callers)
        assert [(each.request, each.is_waiting()) for each in callers] == [("mine", True)]
        callers[0].reply(b"done")
        assert (answer.result(), callers[0].is_waiting()) == (b"done", False)

        answer = pool.submit(call_through, place, 1, b"{}")
        (path,) = eventually(lambda: [p for p in tmp_path.glob("*/*") if p.stat().st_size])
        if os.geteuid() == 0:
            os.chown(path, 4321, -1)
        monkeypatch.setattr(os, "geteuid", lambda: 1234)
        assert files.callers() == []
        with pytest.raises(CheckpointError, match="only the job's own user"):
            answer.result()


def test_as_a_containers_first_process_it_leaves_no_zombies(runs):
    first = runs.root / "first"
    first.write_text(f'#!/bin/sh\nexec {unshare("--pid --fork --mount-proc")} {BIN}/ckpt "$@"')
    first.chmod(0o755)
    job = "say $PPID; orphan=$(true & echo $!); while [ -e /proc/$orphan ]; do sleep 0.02; done"
    runs.run(job, executable=first)
    assert runs.said() == ["1"]
