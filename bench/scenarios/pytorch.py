"""A real training state, saved straight to the server or to the local disk."""

import os
import time
from collections.abc import Iterator
from importlib.util import find_spec

from ..contenders import Ckpt
from ..lab import Lab, settle
from ..processes import Failed, Skipped
from ..results import Row
from ..sizes import MIB

_UPLOAD, _LOCAL = "ckpt upload.open", "local file + fsync"


def save(lab: Lab) -> Iterator[Row]:
    if find_spec("torch") is None:
        raise Skipped("PyTorch is not installed")
    import torch

    state = _training_state(lab.sizes.model_width)
    size = sum(tensor.nbytes for tensor in _tensors(state))
    ckpt, local = Ckpt(lab), lab.folder("local") / "model.pt"
    client = lab.enter_context(ckpt.client())

    def upload() -> None:
        with client.upload("train") as checkpoint, checkpoint.open("model.pt") as file:
            torch.save(state, file)

    def write() -> None:
        with local.open("wb") as file:
            torch.save(state, file)
            file.flush()
            os.fsync(file.fileno())

    def take_back(name: str) -> dict:
        if name == _LOCAL:
            loaded = torch.load(local)
            local.unlink()
            return loaded
        with client.checkpoint("train") as saved, saved.open("model.pt") as file:
            loaded = torch.load(file)
        ckpt.remove("train")
        return loaded

    savers = {_UPLOAD: upload, _LOCAL: write}
    row = Row(f"torch.save of a transformer with AdamW, {size / MIB:.0f} MiB", "s", charted=True)
    for name in lab.turns(savers):
        settle(size)
        began = time.perf_counter()
        savers[name]()
        row.add(name, time.perf_counter() - began)
        pairs = zip(_tensors(state), _tensors(take_back(name)), strict=True)
        if not all(torch.equal(*pair) for pair in pairs):
            raise Failed(f"the state from the {name} differs from what was saved")
    row.note("speed against the local file", row.ratio(_LOCAL, _UPLOAD))
    yield row


def _training_state(width: int) -> dict:
    """After one step, so that the optimizer has its two moments for every weight."""
    import torch

    layers = [torch.nn.TransformerEncoderLayer(width, 8, 4 * width) for _ in range(12)]
    model = torch.nn.Sequential(*layers)
    optimizer = torch.optim.AdamW(model.parameters())
    torch.nn.functional.mse_loss(model(torch.randn(16, width)), torch.randn(16, width)).backward()
    optimizer.step()
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}


def _tensors(state: dict) -> Iterator:
    yield from state["model"].values()
    for moments in state["optimizer"]["state"].values():
        yield from moments.values()
