"""What a save costs a training loop, beside a copy in memory and PyTorch's own files."""

import io
import time
import warnings
from collections.abc import Callable, Iterator
from importlib.util import find_spec

from .. import files
from ..contenders import Ckpt
from ..lab import Lab, settle
from ..processes import Failed, Skipped, timed
from ..proxy import Proxy
from ..results import Row
from ..sizes import MIB, in_words

_TENSOR_BYTES = 4 * MIB
_JOB = "train"


def training(lab: Lab) -> Iterator[Row]:
    if find_spec("torch") is None:
        raise Skipped("PyTorch is not installed")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        run = _Training(lab)
        yield run.async_save()
        yield run.torch_save()
        yield from run.save_and_load()
        yield run.delta()


def _seconds(work: Callable[[], object]) -> tuple[float, object]:
    began = time.perf_counter()
    result = work()
    return time.perf_counter() - began, result


class _Training:
    def __init__(self, lab: Lab) -> None:
        import torch
        import torch.distributed.checkpoint as dcp

        from ckptserver.integrations import dcp as ours

        self.torch, self.dcp, self.ours = torch, dcp, ours
        self.lab, self.ckpt, self.size = lab, Ckpt(lab), lab.sizes.training_state
        self.local = lab.folder("local") / "checkpoint"
        count = self.size // _TENSOR_BYTES
        self.state = {f"layer{index}": torch.randn(_TENSOR_BYTES // 4) for index in range(count)}
        self.copy = {name: tensor.clone() for name, tensor in self.state.items()}
        self.what = f"{in_words(self.size)} in tensors of {in_words(_TENSOR_BYTES)}"

    def _writer(self, via: str | None = None):
        return self.ours.Writer(_JOB, **self.ckpt.settings(via))

    def _reader(self):
        return self.ours.Reader(_JOB, **self.ckpt.settings())

    def _step(self) -> None:
        """Changes every block, so that no delta helps, and clears what the last turn has left."""
        for tensor in self.state.values():
            tensor.add_(1)
        files.delete(self.local)
        self.ckpt.wait_until_idle()
        settle(self.size)

    def _check(self, loaded: dict, name: str) -> None:
        if not all(self.torch.equal(tensor, loaded[key]) for key, tensor in self.state.items()):
            raise Failed(f"the state from {name} differs from what was saved")

    def _load(self, reader) -> dict:
        self.dcp.load(self.copy, storage_reader=reader)
        return self.copy

    def _standstills(self, row: Row, savers: dict[str, Callable[[], Callable[[], dict]]]) -> None:
        """Each saver gives a function that waits for its save, and reads it back."""
        for turn, name in enumerate([*savers, *self.lab.turns(savers)]):
            self._step()
            seconds, read_back = _seconds(savers[name])
            self._check(read_back(), name)
            if turn >= len(savers):  # after the first save
                row.add(name, seconds)

    def async_save(self) -> Row:
        def copy():
            for name, tensor in self.state.items():
                self.copy[name].copy_(tensor)
            return lambda: self.copy

        def saver(writer, reader):
            def save():
                future = self.dcp.async_save(self.state, storage_writer=writer())
                return lambda: future.result() and self._load(reader())

            return save

        savers = {
            "Writer": saver(self._writer, self._reader),
            "PyTorch's writer": saver(
                lambda: self.dcp.FileSystemWriter(self.local),
                lambda: self.dcp.FileSystemReader(self.local),
            ),
            "a copy in memory": copy,
        }
        self._standstills(row := Row(f"dcp.async_save of {self.what}: the loop waits", "s"), savers)
        self._writer().close()
        row.expect("against the copy", row.ratio("Writer", "a copy in memory"), "at most", 1.5)
        row.note("the same for PyTorch's writer", row.ratio("PyTorch's writer", "a copy in memory"))
        return row

    def torch_save(self) -> Row:
        client, memory = self.lab.enter_context(self.ckpt.client()), io.BytesIO()

        def uploader(background: bool):
            def save():
                upload = client.upload("plain", background=background)
                with upload, upload.open("model.pt") as file:
                    self.torch.save(self.state, file)
                return lambda: read_back(upload.wait().number)

            return save

        def read_back(number: int) -> dict:
            with client.checkpoint("plain", number=number) as saved:
                return self.torch.load(saved.open("model.pt"))

        def to_memory():
            memory.seek(0)
            self.torch.save(self.state, memory)
            return lambda: self.torch.load(io.BytesIO(memory.getbuffer()))

        savers = {"background": uploader(True), "stream": uploader(False), "to memory": to_memory}
        self._standstills(row := Row(f"torch.save of {self.what}: the loop waits", "s"), savers)
        client.close()
        row.expect(
            "background against memory", row.ratio("background", "to memory"), "at most", 1.25
        )
        row.note("the same for a stream", row.ratio("stream", "to memory"))
        return row

    def save_and_load(self) -> Iterator[Row]:
        ours, theirs = "ckpt", "PyTorch on the local disk"
        saving = Row(f"dcp.save of {self.what}, until it is durable", "s")
        loading = Row(f"dcp.load of {self.what}, cold", "s")
        ways = {
            ours: (self._writer, self._reader, self.ckpt.data),
            theirs: (
                lambda: self.dcp.FileSystemWriter(self.local),
                lambda: self.dcp.FileSystemReader(self.local),
                self.local,
            ),
        }

        def measure(name: str) -> None:
            writer, reader, folder = ways[name]
            self._step()
            saving.add(
                name, _seconds(lambda: self.dcp.save(self.state, storage_writer=writer()))[0]
            )
            self.ckpt.wait_until_idle()
            files.uncache(folder)
            settle(self.size)
            loading.add(name, _seconds(lambda: self._load(reader()))[0])
            self._check(self.copy, name)

        for name in self.lab.turns(ways):
            measure(name)
        saving.expect("time against PyTorch's writer", saving.ratio(ours, theirs), "at most", 1)
        loading.expect("time against PyTorch's reader", loading.ratio(ours, theirs), "at most", 1.3)
        yield from (saving, loading)

    def delta(self) -> Row:
        row = Row("The bytes sent when every 20th of those tensors has changed", "%")
        work, tensors = self.lab.folder("work"), [*self.state.values()]
        changed = tensors[::20]

        def with_writer(step: int, via: str) -> dict:
            self.dcp.save(self.state, storage_writer=self._writer(via))
            return self._load(self._reader())

        def in_a_new_folder(step: int, via: str) -> dict:
            (folder := work / f"checkpoint-{step}").mkdir()
            self.torch.save(self.state, folder / "model.pt")
            timed(self.ckpt.command("store", "folders", folder, via=via))
            files.delete(folder)
            return self.torch.load(self.ckpt.stored("folders") / folder.name / "model.pt")

        for name, save in {"Writer": with_writer, "a new folder": in_a_new_folder}.items():
            for step in range(1 + min(self.lab.rounds, 3)):
                for tensor in changed:
                    tensor.add_(1)
                with Proxy(self.ckpt.host, self.ckpt.port) as proxy:
                    self._check(save(step, proxy.address), name)
                if step:
                    row.add(name, 100 * proxy.carried / self.size)
            row.expect(f"with {name}", row.median(name), "at most", 8, "%")
        return row
