"""`upload` and `checkpoint`: writing and reading a checkpoint's files without a disk."""

import io
import os
import pickle
import random
import tarfile
import time
import zipfile
from array import array
from contextlib import suppress

import pytest

from ckptserver import CheckpointError, Damaged, Invalid, NotFound, Superseded
from tests.support.proxy import DOWN, UP, Fault
from tests.support.trees import MIB, contents, flip_bit, noise


def write(client, files, **options):
    with client.upload("sim", **options) as upload:
        for name, content in files.items():
            with upload.open(name) as file:
                file.write(content)
    return upload.result


def test_an_upload_is_an_ordinary_checkpoint(client, target):
    files = {"empty": b"", "deep/er/model": noise(2 * MIB), "deep/step": b"7"}
    stored = write(client, files, label="seven", meta={"loss": "0.1"})
    assert (stored.number, stored.files, stored.bytes) == (1, 3, 2 * MIB + 1)
    client.restore("sim", target)
    assert contents(target) == files
    with client.checkpoint("sim") as saved:
        assert (saved.number, saved.label, saved.meta) == (1, "seven", {"loss": "0.1"})
        assert {name: saved.open(name).read() for name in saved.names} == files


def test_zipfile_tarfile_pickle_and_text_work_through_both(client):
    weights, state = noise(2 * MIB + 3), {"weights": array("d", range(1000))}
    with client.upload("sim") as upload:
        with upload.open("zip") as file, zipfile.ZipFile(file, "w") as archive:
            archive.writestr("weights", weights)
            archive.writestr("step", "7")
        with upload.open("tar") as file, tarfile.open(fileobj=file, mode="w") as archive:
            archive.addfile(tarfile.TarInfo("member"))
        with upload.open("pickle") as file:
            pickle.dump(state, file, protocol=5)
        with io.TextIOWrapper(upload.open("text"), "utf-8") as file:
            print("ü", file=file)
        with upload.open("array") as file:
            assert file.write(state["weights"]) == 8000
    with client.checkpoint("sim") as saved:
        with zipfile.ZipFile(saved.open("zip")) as archive:
            assert (archive.read("step"), archive.read("weights")) == (b"7", weights)
        with tarfile.open(fileobj=saved.open("tar")) as archive:
            assert archive.getnames() == ["member"]
        assert pickle.load(saved.open("pickle")) == state
        assert list(io.TextIOWrapper(saved.open("./text"), "utf-8")) == ["ü\n"]
        assert saved.open("array").read() == state["weights"].tobytes()


def test_seeks_and_reads_act_as_on_a_local_file(client):
    data = noise(18 * MIB) + bytes(2 * MIB) + b"tail"  # more than is cached, and a hole
    write(client, {"a": data})
    local, dice = io.BytesIO(data), random.Random(1)
    with client.checkpoint("sim") as saved, saved.open("a") as remote:
        for _ in range(100):
            place, whence = dice.randrange(len(data) + MIB), dice.randrange(3)
            offset = place - (0, local.tell(), len(data))[whence]
            assert remote.seek(offset, whence) == local.seek(offset, whence)
            size = dice.choice([0, 1, 70_000, MIB, 3 * MIB])
            assert remote.read(size) == local.read(size)
        for offset, whence in ((-1, os.SEEK_SET), (0, os.SEEK_HOLE)):
            with pytest.raises(OSError, match="seek"):
                remote.seek(offset, whence)


def test_a_small_read_fetches_only_its_block(server, client):
    write(client, {"a": noise(8 * MIB)})
    with client.checkpoint("sim") as saved, saved.open("a") as file:
        file.seek(-10, os.SEEK_END)
        file.read()
    assert [(each["kind"], each["bytes"]) for each in server.transfers(2)[1:]] == [("S S", MIB)]


@pytest.mark.parametrize(("swallowed", "raised"), [((), KeyError), ((KeyError,), CheckpointError)])
def test_an_error_while_writing_stores_nothing(client, swallowed, raised):
    def save():
        with client.upload("sim") as upload, suppress(*swallowed), upload.open("a") as file:
            file.write(noise(2 * MIB))
            raise KeyError("half way")

    with pytest.raises(raised, match="half way"):
        save()
    with pytest.raises(NotFound), client.checkpoint("sim"):
        pass


@pytest.mark.parametrize("size", [2, 4])
def test_an_upload_of_the_wrong_total_size_is_refused(client, size):
    with pytest.raises(CheckpointError) as caught:
        write(client, {"a": b"123"}, size=size)
    assert caught.value.code == "bad-size"


def test_misuse_is_named(client):
    with client.upload("sim") as upload:
        for name in ("/absolute", "../up", ""):
            with pytest.raises(Invalid):
                upload.open(name)
        with upload.open("a") as file, pytest.raises(Invalid, match="close"):
            upload.open("b")
        with pytest.raises(ValueError, match="closed"):
            file.write(b"late")
        with pytest.raises(Invalid, match="twice"):
            upload.open("a")
    with pytest.raises(Invalid, match="ended"):
        upload.open("c")
    with client.checkpoint("sim") as saved:
        assert saved.names == ["a"]
    with pytest.raises(Invalid, match="`with` block"):
        saved.open("a")


def test_a_start_during_an_upload_fences_it(client):
    with pytest.raises(Superseded), client.upload("sim"):
        client.start("sim")


def test_damage_keeps_its_type_when_a_loader_wraps_it(server, client):
    write(client, {"a": b"data"})
    flip_bit(server.job_folder("alice/sim") / "000001/files/a")

    def load(file):
        try:
            file.read()
        except Exception:
            raise RuntimeError("cannot load") from None

    with pytest.raises(Damaged), client.checkpoint("sim") as saved:
        load(saved.open("a"))


@pytest.mark.lengthy
def test_both_outlive_the_idle_timeout_and_a_checkpoint_outlives_pruning(serve):
    server = serve("--idle-timeout", "2s", "--keep", 1)
    client = server.client()
    write(client, {"a": b"first"})
    with client.checkpoint("sim") as saved, client.upload("slow") as upload:
        write(client, {"a": b"second"})
        time.sleep(3)
        assert [each.number for each in client.list("sim")] == [2]
        assert saved.open("a").read() == b"first"
    assert upload.result.number == 1
    assert [each.get("cause") for each in server.transfers(4)] == [None] * 4


def test_both_go_on_over_a_broken_connection(server, proxy):
    data, cuts = noise(6 * MIB), [Fault(way, after=3 * MIB + 1) for way in (UP, DOWN)]
    write(server.client(via=proxy(server, cuts[0])), {"first": b"1", "a": data})
    with server.client(via=proxy(server, cuts[1])).checkpoint("sim") as saved:
        assert saved.open("a").read() == data
    assert all(cut.struck.is_set() for cut in cuts)


def test_a_file_left_open_fails_the_upload(client):
    wrappers = []

    def leave_open():
        with client.upload("sim") as upload:
            wrappers.append(text := io.TextIOWrapper(upload.open("state.json")))
            text.write('{"step": 7}')

    with pytest.raises(Invalid, match=r"close state\.json"):
        leave_open()
    with pytest.raises(Invalid, match="has ended"):
        wrappers[0].close()
    assert client.jobs() == []
