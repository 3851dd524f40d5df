"""One suite for every kind of work folder, and then what only some kinds can show."""

import os
import re
from contextlib import suppress

import pytest

from tests.support.commands import program
from tests.support.crash.volumes import run
from tests.support.trees import MIB, contents, make_tree, noise

pytestmark = pytest.mark.slow

FILES = {"state": b"1", "sub/big": noise(3 * MIB), "sub/deep/read-only": b"2", "tool": b"echo ran"}


def visible(folder):
    return {name: data for name, data in contents(folder).items() if not name.startswith(".ckpt-")}


def inherited(path):
    acl = b""
    with suppress(OSError):
        acl = os.getxattr(path, "system.posix_acl_access")
    return path.stat().st_gid, (42002).to_bytes(4, "little") in acl


def warnings(done):
    return [line for line in done.stderr.splitlines() if "warning" in line]


@pytest.fixture
def stored(client, tree):
    source = tree(FILES)
    os.chmod(f"{source}/tool", 0o755)
    os.chmod(f"{source}/sub/deep/read-only", 0o444)
    os.chmod(f"{source}/sub/deep", 0o555)
    os.symlink("state", f"{source}/link")
    client.store("sim", source)


def test_restore_and_store_make_a_round_trip(user, work, kind, stored, client, target):
    before = os.listdir(work)
    assert len(warnings(user.sh("ckpt restore sim", work))) == (kind == "fuse")
    assert visible(work) == FILES
    user.sh("touch new; mkdir new.d; echo changed > state; echo changed >> sub/big", work)
    assert {inherited(work / name) for name in FILES} == {inherited(work / "new")}
    assert (work / "sub").stat().st_mode & 0o2000 == (work / "new.d").stat().st_mode & 0o2000
    user.sh("ckpt restore sim --exact", work)
    assert sorted(os.listdir(work)) == sorted([*before, "link", "state", "sub", "tool"])
    assert (user.sh("sh -c ./tool; cat link", work).stdout, visible(work)) == ("ran\n1", FILES)
    assert warnings(user.sh("ckpt store copy .", work)) == []
    client.restore("copy", target)
    assert (contents(target), len(os.listdir(target))) == (FILES, 4)


def test_a_job_is_evicted_resumes_in_its_folder_and_finishes(user, work, client):
    line = f"ckpt run sim --dir {work} --append-only log -- sh -ec"
    first = (
        "mkdir out; echo 1 | tee out/step log; ckpt commit; echo torn | tee -a out/step log late"
    )
    assert warnings(user.sh(f"{line} '{first}; kill $PPID; exec sleep 60'", status=99)) == []
    done = user.sh(f"{line} 'cat out/step log; test ! -e late; echo 2 > out/step'")
    assert (done.stdout, warnings(done)) == ("1\n1\n", [])
    with client.checkpoint("sim") as saved:
        assert (saved.finished, sorted(saved.names)) == (True, ["log", "out/step"])
    user.sh(f"rm log; echo mine > out/step; {line} false", work)
    assert visible(work) == {"log": b"1\n", "out/step": b"2\n"}
    assert (work / ".ckpt-strays/results/out/step").read_text() == "mine\n"


def test_a_job_resumes_from_elsewhere_and_an_edit_gets_to_run(user, work, stored):
    line = f"ckpt run sim --dir {work} {{}} -- sh tool"
    user.sh("echo 'echo mended; exit 3' > tool", work)
    done = user.sh(line.format("--done-if never"), status=99)
    (advice,) = [text for text in warnings(done) if "tool differed" in text]
    command, flags = re.findall(r"`((?:mv|--)[^`]*)`", advice)
    mended = user.sh(f"{command}; {line.format(flags)}", status=3)
    assert (done.stdout, mended.stdout) == ("ran\n", "mended\n")


def test_a_watched_program_deletes_its_older_saves(user, work, client):
    script = """for n in 1 2 3; do
        mkdir tmp; head -c 3000000 /dev/urandom > tmp/state; mv tmp step-$n
        sleep 0.3; rm -rf step-$((n - 1))
    done"""
    user.sh(f"ckpt run sim --dir {work} --watch 'step-*' -- sh -ec '{script}'")
    with client.checkpoint("sim") as saved:
        assert saved.names == ["step-3/state"]


def test_a_file_that_is_open_when_it_is_deleted_or_replaced_stops_nothing(user, work, client):
    script = """echo 1 | tee state gone; exec 3<gone; rm gone
        ckpt store sim .; mkdir stray; echo 2 | tee state stray/file; exec 4<state 5<stray/file
        ckpt restore sim --exact; ckpt run sim --dir . -- true"""
    user.sh(script, work)
    with client.checkpoint("sim") as saved:
        assert (saved.names, saved.open("state").read()) == (["state"], b"1\n")


@pytest.mark.parametrize("kind", ["own volume"])
def test_a_lost_and_found_in_the_checkpoint_stops_no_restore(user, work, client, tree):
    os.mkdir(f"{(source := tree({'state': '1'}))}/lost+found")
    client.store("sim", source)
    user.sh("ckpt restore sim; ckpt run sim --dir . -- cat state", work)
    assert (work / "lost+found").stat().st_uid == 0


@pytest.mark.parametrize("kind", ["plain"])
def test_a_restored_file_inherits_from_its_own_folder(user, work, stored):
    user.sh(f"mkdir sub; chgrp {user.project} sub; chmod g+s sub", work)
    run(program("setfacl"), "--default", "--modify", "user:42002:rwx", work / "sub")
    user.sh("ckpt restore sim", work)
    assert visible(work) == FILES
    assert inherited(work / "state") == (user.uid, False)
    for name in ("sub/big", "sub/deep", "sub/deep/read-only"):
        assert inherited(work / name) == (user.project, True)


@pytest.mark.parametrize("kind", ["plain"])
def test_what_is_mounted_into_the_folder_is_left_alone(user, work, base, stack):
    def mount(name):
        user.sh(f"{'mkdir' if (host / name).is_dir() else 'touch'} {name}", work)
        run("mount", "--bind", host / name, work / name)
        stack.callback(run, "umount", work / name)

    make_tree(host := base / "host", files := {"conf": b"1", "late": b"2", "data/set": b"3"})
    run("chown", "-R", user.uid, host / "data")
    line = "ckpt run sim --dir . {} -- sh -c 'ckpt commit; exit 3'"
    mount("conf")
    user.sh(line.format(""), work, status=3)
    mount("late")
    mount("data")
    assert warnings(user.sh(line.format(""), work, status=3)) == []
    os.utime(host / "conf", (1, 1))
    assert len(warnings(user.sh("ckpt restore sim", work))) == 1
    assert contents(host) == files
    (host / "conf").write_text("changed")
    assert "./conf: Device or resource busy" in user.sh("ckpt restore sim", work, status=1).stderr
    assert "--prefer-local ./conf" in user.sh(line.format(""), work, status=1).stderr
    user.sh(line.format("--prefer-local ./conf"), work, status=3)


@pytest.mark.parametrize("kind", ["plain"])
def test_an_edit_on_another_file_system_inside_the_folder_is_kept(user, work, stack, stored):
    user.sh("mkdir sub", work)
    run("mount", "-t", "tmpfs", "-o", f"uid={user.uid}", "tmpfs", work / "sub")
    stack.callback(run, "umount", work / "sub")
    user.sh("echo mine > sub/big; ckpt run sim --dir . -- true", work)
    assert visible(work) == FILES
    assert (work / ".ckpt-strays/run-1/sub/big").read_text() == "mine\n"
