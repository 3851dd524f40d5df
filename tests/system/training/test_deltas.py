"""What travels when a few tensors change, in the formats that training programs write."""

import random
import shutil

import pytest

from tests.support.proxy import UP, Proxy
from tests.support.trees import MIB

pytestmark = pytest.mark.slow
TENSORS, CHANGED = 128, 7  # 5 %, rounded up


@pytest.mark.parametrize("library", ["safetensors", "torch"])
def test_a_new_folder_with_few_changed_tensors_sends_little(server, tmp_path, library):
    import torch
    from safetensors.torch import save_file

    save = {"safetensors": save_file, "torch": torch.save}[library]
    torch.manual_seed(0)
    state = {f"layer{n}.weight": torch.rand(MIB) for n in range(TENSORS)}
    (folder := tmp_path / "checkpoint-100").mkdir()
    save(state, folder / "model")
    server.client().store("train", folder)
    for name in random.Random(0).sample(sorted(state), CHANGED):
        state[name] += 1
    save(state, (folder := folder.rename(tmp_path / "checkpoint-200")) / "model")
    with Proxy(server) as proxy:
        stored = server.client(via=proxy).store("train", folder)
        print(f"{library}: sent {proxy.passed[UP]} of {stored.bytes} bytes")
        assert CHANGED * 4 * MIB <= proxy.passed[UP] <= 0.08 * stored.bytes
    assert [each.state for each in server.client().verify("train", number=2)] == ["good"]
    server.client().remove("train")
    shutil.rmtree(folder)
