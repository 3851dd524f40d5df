"""Writer and Reader in one process."""

import collections
import gc
import inspect
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import h5py
import numpy
import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from ckptserver import CheckpointError, Damaged, Invalid, NoSpace, NotFound, Unavailable
from ckptserver.client.store.saves import Saves
from ckptserver.integrations.dcp import Reader, Writer, background, slices
from tests.support.manual import codes, table
from tests.support.proxy import DOWN, UP, Fault
from tests.support.servers import eventually
from tests.support.spools import put
from tests.support.trees import MIB, flip_bit

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:torch.distributed is disabled")]


@pytest.fixture
def use(monkeypatch):
    def use(server, via=None):
        for name, value in (server.env(via=via) | {"CKPT_JOB": "train"}).items():
            monkeypatch.setenv(name, value)
        return server

    yield use
    Saves().settle()


@pytest.fixture
def server(serve, use):
    return use(serve("--keep", "10", "--quota", "200MiB"))


def every_kind():
    torch.manual_seed(1)
    base = torch.randn(700, 900)
    return {
        "model": collections.OrderedDict(
            large=base,
            view=base[5:9],
            transposed=base[:30, :20].t(),
            weight=torch.nn.Parameter(torch.randn(3, 3)),
            zeros=torch.zeros(MIB),
            empty=torch.empty(0, 3),
        ),
        "types": [base[0].to(each) for each in (torch.bfloat16, torch.float8_e4m3fn, torch.bool)],
        "conjugate": torch.randn(4, dtype=torch.complex64).conj(),
        "scalar": torch.tensor(7),
        "pair": (torch.ones(2), "é"),
        "step": 12,
    }


def blank(value):
    if isinstance(value, dict):
        return {key: blank(each) for key, each in value.items()}
    if isinstance(value, list):
        return [*map(blank, value)]
    return torch.ones_like(value).resolve_conj() if isinstance(value, torch.Tensor) else None


def plain(value):
    if isinstance(value, dict):
        return {key: plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [*map(plain, value)]
    return (value.dtype, value.shape, value.tolist()) if torch.is_tensor(value) else value


def loaded(like, **which):
    dcp.load(state := blank(like), storage_reader=Reader(**which))
    return state


def cause_of(failure):
    [(cause, _)] = failure.value.failures.values()
    return cause


@pytest.mark.parametrize("in_background", [False, True])
def test_every_kind_of_item_comes_back(server, client, in_background):
    state, saver = every_kind(), Writer(label="one", meta={"loss": "1"}, pin="best")
    if in_background:
        saving = dcp.async_save(state, storage_writer=saver)
        state["model"]["large"].zero_()
        state["pair"][0].zero_()
        saving.result()
    else:
        dcp.save(state, storage_writer=saver)
    assert plain(loaded(state)) == plain(every_kind())
    [info], reader = client.list("train"), Reader(pin="best")
    assert (info.parts, reader.number, reader.label, reader.meta) == (2, 1, "one", {"loss": "1"})
    assert info.bytes < 7 * MIB  # neither the view nor the pair has brought its whole storage


def test_pytorchs_own_tools_read_a_restored_checkpoint(server, client, target, tmp_path):
    dcp.save(every_kind(), storage_writer=Writer())
    client.restore("train", to=target, part="all")
    dcp.load(state := blank(every_kind()), checkpoint_id=target)
    assert plain(state) == plain(every_kind())
    dcp_to_torch_save(target, tmp_path / "whole.pt")
    assert plain(torch.load(tmp_path / "whole.pt")) == plain(every_kind())


def test_a_load_converts_to_the_targets_type_and_layout(server):
    state = {"a": torch.randn(600, 700), "b": torch.randn(600, 700)}
    dcp.save(state, storage_writer=Writer())
    target = {"a": torch.empty(700, 600).t(), "b": torch.empty(600, 700, dtype=torch.float64)}
    dcp.load(target, storage_reader=Reader())
    assert all(torch.equal(target[key].float(), state[key]) for key in state)


class Boxes(dcp.DefaultLoadPlanner):
    """Asks for pieces of one tensor, as the ranks of a larger job would."""

    def __init__(self, boxes):
        super().__init__()
        self.chunks = [ChunkStorageMetadata(*map(torch.Size, box)) for box in boxes]
        self.pieces, self.committed = [torch.empty(size) for _, size in boxes], []

    def create_local_plan(self):
        stored = self.metadata.state_dict_metadata["t"]
        return dcp.LoadPlan(create_read_items_for_chunk_list("t", stored, self.chunks))

    def resolve_tensor(self, item):
        return self.pieces[item.dest_index.index]

    def commit_tensor(self, item, tensor):
        self.committed.append(item.dest_index.index)


def fetch(whole, boxes):
    dcp.load({}, storage_reader=Reader(), planner=(planner := Boxes(boxes)))
    assert sorted(planner.committed) == [*range(len(boxes))]
    for (corner, size), piece in zip(boxes, planner.pieces, strict=True):
        sides = tuple(slice(at, at + length) for at, length in zip(corner, size, strict=True))
        assert torch.equal(piece, whole[sides])


def test_any_boxes_of_a_tensor_come_back_even_if_they_overlap(server, monkeypatch):
    monkeypatch.setattr(slices, "_MOST_BYTES", 300_000)
    dcp.save({"t": (whole := torch.randn(3, 500, 700))}, storage_writer=Writer())

    def side(length):
        ends = st.lists(st.integers(0, length), min_size=2, max_size=2, unique=True).map(sorted)
        return ends.map(lambda ends: (ends[0], ends[1] - ends[0]))

    box = st.tuples(*map(side, whole.shape)).map(lambda sides: [*zip(*sides, strict=True)])

    @settings(max_examples=60)
    @given(st.lists(box, min_size=1, max_size=3))
    def check(boxes):
        fetch(whole, boxes)

    check()


@pytest.mark.parametrize(
    ("box", "most"), [(((1, 0, 0), (1, 4096, 1024)), 17), (((0, 1024, 0), (4, 256, 1024)), 8)]
)
def test_a_load_fetches_only_the_blocks_that_it_needs(server, use, proxy, box, most):
    dcp.save({"t": (whole := torch.randn(4, 4096, 1024))}, storage_writer=Writer())
    use(server, counter := proxy(server))
    fetch(whole, [box])
    assert counter.passed[DOWN] < (most + 0.1) * MIB


def test_only_the_changed_tensors_are_sent_even_when_other_items_grow(server, use, proxy):
    state = {f"t{index}": torch.randn(MIB) for index in range(20)} | {"log": "a"}
    dcp.save(state, storage_writer=Writer())
    use(server, counter := proxy(server))
    dcp.save(state := state | {"t7": torch.randn(MIB), "log": "a" * 999}, storage_writer=Writer())
    assert 4 * MIB < counter.passed[UP] < 0.08 * 80 * MIB
    assert torch.equal(loaded(state)["t7"], state["t7"])


def test_a_save_and_a_load_go_on_through_broken_connections_on_a_fleet(serve, use, proxy, tmp_path):
    (bucket := tmp_path / "bucket").mkdir()
    first = serve("--remote", f"file://{bucket}")
    use(first, proxy(first, Fault(UP, after=2 * MIB)))
    dcp.save(every_kind(), storage_writer=Writer())
    cold = serve("--remote", f"file://{bucket}")
    use(cold, proxy(cold, Fault(DOWN, after=99 * MIB), Fault(DOWN, after=3 * MIB)))
    assert plain(loaded(every_kind())) == plain(every_kind())


def test_an_outage_or_a_foreign_checkpoint_is_not_taken_for_none(server, client, nowhere):
    with pytest.raises(NotFound):
        Reader()
    with pytest.raises(Unavailable):
        Reader(server=nowhere, timeout=0)
    for options in ({}, {"part": (0, 1), "label": "x"}):
        put(client, "train", **options)
        with pytest.raises(Invalid, match="not made by a Writer"):
            Reader()


def test_a_checkpoint_that_goes_after_it_was_chosen_is_not_taken_for_none(server, client):
    dcp.save({"t": torch.ones(2)}, storage_writer=Writer())
    reader = Reader()
    client.remove("train")
    with pytest.raises(dcp.CheckpointException) as failure:
        dcp.load({"t": torch.ones(2)}, storage_reader=reader)
    assert type(cause_of(failure)) is CheckpointError


def test_damage_fails_the_load_and_the_next_reader_takes_the_older_checkpoint(server):
    for step in (1, 2):
        dcp.save({"t": torch.full([MIB], step)}, storage_writer=Writer(), checkpoint_id=f"s{step}")
    flip_bit(max(server.spool.rglob("__0_0.distcp"), key=os.path.getctime), 2 * MIB)
    with pytest.raises(dcp.CheckpointException) as failure:
        loaded({"t": torch.full([MIB], 0)})
    assert isinstance(cause_of(failure), Damaged)
    assert Reader().label == "s1"


def test_metadata_that_another_save_left_behind_never_makes_a_good_checkpoint(server, client):
    dcp.save({"t": torch.ones(2)}, storage_writer=Writer())
    put(client, "train", part=(1, 2), label="dcp")
    with pytest.raises(dcp.CheckpointException, match="metadata of another save"):
        dcp.save({"t": torch.zeros(2)}, storage_writer=Writer())
    assert Reader().number == 1
    dcp.save({"t": torch.zeros(2)}, storage_writer=Writer())
    assert Reader().number == 3


def test_a_part_of_another_save_is_never_loaded(server, client):
    class Overwritten(Writer):
        def finish(self, metadata, results):
            with client.upload("train", part=(0, 2), label="dcp") as upload:
                upload.open("__0_0.distcp").close()
            super().finish(metadata, results)

    dcp.save({"t": torch.ones(2)}, storage_writer=Overwritten())
    with pytest.raises(dcp.CheckpointException, match="is from another save"):
        loaded({"t": torch.ones(2)})
    assert client.list("train")[0].state == "rejected"


def test_a_save_whose_parts_do_not_join_fails(server):
    class Relabelled(Writer):
        def finish(self, metadata, results):
            self.reset("other")
            super().finish(metadata, results)

    with pytest.raises(dcp.CheckpointException, match="have not joined"):
        dcp.save({"t": torch.ones(2)}, storage_writer=Relabelled())


@pytest.mark.parametrize("later", [dcp.save, dcp.async_save])
def test_overlapping_saves_commit_in_order_each_with_its_own_values(
    server, client, use, proxy, later
):
    use(server, proxy(server, fault := Fault(UP, "stall", after=MIB)))
    state = {"t": torch.full([8 * MIB], 1.0)}
    with ThreadPoolExecutor() as pool:  # whichever thread has begun it
        pool.submit(dcp.async_save, state, storage_writer=Writer(label="1"))
    state["t"] += 1
    threading.Timer(0.3, fault.release.set).start()
    later(state, storage_writer=Writer(label="2"))
    Writer().close()
    assert [each.label for each in client.list("train")] == ["1", "2"]
    assert [loaded(state, number=number)["t"].unique().item() for number in (1, 2)] == [1, 2]


def test_the_copy_goes_to_the_same_memory_even_from_new_tensors(server):
    def areas():
        maps = Path("/proc/self/maps").read_text().splitlines()
        return {line.split()[4] for line in maps if "ckptserver-staging" in line}

    def save(size):
        future = dcp.async_save({"t": torch.ones(size)}, storage_writer=Writer())
        Reader()
        return future

    Writer().close()
    gc.collect()
    others, futures = areas(), [save(MIB)]
    [own] = areas() - others
    futures.append(save(MIB // 2))
    assert areas() - others == {own}
    Writer().close()
    eventually(lambda: own not in areas())


def test_threads_that_save_at_once_do_not_share_memory(server):
    def save(value):
        for _ in range(5):
            state = {"t": torch.full([MIB], value)}
            dcp.async_save(state, storage_writer=Writer(f"job{value}")).result()
            assert loaded(state, job=f"job{value}")["t"].unique().item() == value

    with ThreadPoolExecutor(3) as pool:
        assert len([*pool.map(save, (2, 3, 4))]) == 3


class FailingPlanner(dcp.DefaultSavePlanner):
    def create_local_plan(self):
        raise KeyError("the planner's own")


def test_an_error_that_its_future_has_raised_is_not_raised_again(serve, use):
    use(serve("--quota", "2MiB"))
    with pytest.raises(dcp.CheckpointException) as failure:
        dcp.async_save({"t": torch.randn(MIB)}, storage_writer=Writer()).result()
    assert isinstance(cause_of(failure), NoSpace)
    dcp.async_save({"t": torch.ones(2)}, storage_writer=Writer()).result()


@pytest.mark.parametrize("later", [dcp.save, dcp.async_save])
@pytest.mark.parametrize("planner", [None, FailingPlanner()])
def test_an_unheard_error_is_raised_by_the_next_save_which_is_still_made(
    serve, use, caplog, later, planner
):
    use(serve("--quota", "2MiB"))
    dcp.async_save({"t": torch.randn(MIB)}, storage_writer=Writer(label="1"), planner=planner)
    eventually(lambda: "the background save 1 of train failed" in caplog.text)
    with pytest.raises((CheckpointError, dcp.CheckpointException), match="save 1 of train failed"):
        later({"t": torch.ones(2)}, storage_writer=Writer(label="2"))
    Writer().close()
    assert Reader().label == "2"


def test_finish_waits_for_an_async_save(server, client):
    dcp.async_save({"t": torch.randn(MIB)}, storage_writer=Writer())
    assert client.finish("train").newest == 1


def test_memory_is_not_used_again_if_the_end_of_a_save_cannot_be_seen(server, monkeypatch, caplog):
    monkeypatch.setattr(background, "_future_of_caller", lambda: None)
    dcp.async_save({"t": torch.ones(2)}, storage_writer=Writer()).result()
    first, second = (Writer().stage({"t": torch.ones(2)})["t"] for _ in range(2))
    assert first.data_ptr() != second.data_ptr()
    assert "wait for each async_save" in caplog.text


def test_mistakes_are_named(server, monkeypatch):
    with pytest.raises(Invalid, match="use_collectives"):
        dcp.save({"t": torch.ones(2)}, storage_writer=Writer(), use_collectives=False)
    with pytest.raises(Invalid, match="must map text to text"):
        Writer(meta={"step": 1})
    monkeypatch.delenv("CKPT_JOB")
    with pytest.raises(Invalid, match="name the job"):
        Writer()


def test_h5py_numpy_and_torch_save_into_a_background_upload(client):
    values = numpy.arange(MIB)
    with client.upload("train", background=True) as upload:
        with upload.open("a.h5") as file, h5py.File(file, "w") as archive:
            archive.create_dataset("values", data=values, chunks=True, compression="gzip")
        with upload.open("b.npz") as file:
            numpy.savez(file, values=values)
        with upload.open("c.npy") as file:
            numpy.save(file, values)
        with upload.open("d.pt") as file:
            torch.save(torch.from_numpy(values), file)
    upload.wait()
    with client.checkpoint("train") as saved:
        with h5py.File(saved.open("a.h5")) as archive:
            assert (archive["values"][:] == values).all()
        assert (numpy.load(saved.open("b.npz"))["values"] == values).all()
        assert (numpy.load(saved.open("c.npy")) == values).all()
        assert (torch.load(saved.open("d.pt")).numpy() == values).all()


def test_the_references_table_has_every_keyword():
    rows = table("reference/dcp", "Class")
    assert {codes(name)[0].partition("(")[0]: codes(words) for name, words in rows} == {
        each.__name__: inspect.getfullargspec(each.__init__).kwonlyargs for each in (Writer, Reader)
    }
