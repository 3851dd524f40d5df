"""A folder that the target lacks is built in the staging, and moves with one rename."""

import errno
import os

import pytest

from ckptserver import CheckpointError
from ckptserver.model.limits import MAX_PATH_BYTES
from tests.support.crash.calls import intercepted, os_error
from tests.support.trees import MIB, contents, make_tree, noise, snapshot

FILES = {"new/small": b"1", "new/sub/large": noise(MIB + 1), "new/sub/empty": b"", "old/f": b"2"}


@pytest.fixture
def source(client, tree):
    source = tree(FILES)
    os.symlink("small", f"{source}/new/link")
    os.chmod(f"{source}/new/sub", 0o555)
    client.store("sim", source)
    return source


def restore_watching_renames(client, target, before=lambda name: None):
    """The names that things were renamed to, apart from the marker."""
    names = []

    def rename(_, call):
        if not call.args[0].endswith(b".new"):
            names.append(call.args[1])
            before(call.args[1])
        return call()

    with intercepted(["rename"], rename):
        client.restore("sim", target)
    return sorted(names)


def test_a_new_folder_takes_one_rename(client, source, target):
    (target / "old").mkdir(parents=True)
    assert restore_watching_renames(client, target) == [b"f", b"new"]
    assert snapshot(target) == snapshot(source)


def test_a_folder_that_another_rank_makes_meanwhile_keeps_its_files(client, source, target):
    def other_rank(name):
        if name == b"new":
            make_tree(target, {"new/theirs": b"3"})

    restore_watching_renames(client, target, other_rank)
    assert contents(target) == FILES | {"new/theirs": b"3"}
    assert sorted(os.listdir(target)) == ["new", "old"]


def test_where_folders_cannot_be_renamed_their_files_move_one_by_one(client, source, target):
    def refuse(name):
        if name in (b"new", b"sub", b"old"):
            raise os_error(errno.EXDEV)

    restore_watching_renames(client, target, refuse)
    assert snapshot(target) == snapshot(source)


def test_names_that_the_target_takes_for_the_same_never_become_one_file(client, tree, target):
    client.store("sim", tree({"new/f": "lower", "new/F": "UPPER CASE"}))

    def ignoring_case(_, call):
        path, flags, *rest = call.args
        folded = path.lower() if flags & os.O_CREAT else path
        return call.func(folded, flags, *rest, **call.keywords)

    with intercepted(["open"], ignoring_case), pytest.raises(CheckpointError, match="File exists"):
        client.restore("sim", target)
    assert not target.exists()


def test_the_longest_path_fits_whatever_its_folder_is_staged_as(client, target):
    longest = "z/" + ("d" * 254 + "/") * 16
    longest += "f" * (MAX_PATH_BYTES - len(longest))
    with client.upload("sim") as upload:
        for name in [*(f"a{index}/f" for index in range(10)), longest]:
            with upload.open(name) as file:
                file.write(b"x")
    client.restore("sim", target)
    root = os.open(target, os.O_RDONLY)
    assert os.stat(longest, dir_fd=root).st_size == 1
    os.close(root)
