"""One rank of test_dcp_ranks.py, which names the function that it runs."""

import json
import os
import signal
import subprocess
import sys

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import ckptserver
from ckptserver.integrations.dcp import Reader, Writer

SHAPES = {"rows": (6143, 1024), "columns": (301, 257), "few": (2, 5), "copied": (9, 9)}
PLACEMENTS = {"rows": Shard(0), "columns": Shard(1), "few": Shard(0), "copied": Replicate()}


def whole(step):
    torch.manual_seed(step)
    return {name: torch.randn(shape) for name, shape in SHAPES.items()}


def sharded(step):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    return {"step": step} | {
        name: distribute_tensor(tensor, mesh, [PLACEMENTS[name]], src_data_rank=None)
        for name, tensor in whole(step).items()
    }


def load(**which):
    """Gives the step, once the weights have turned out to be that step's."""
    dcp.load(state := sharded(0), storage_reader=Reader(**which))
    for name, tensor in whole(state["step"]).items():
        assert torch.equal(state[name].full_tensor(), tensor), name
    return state["step"]


def save_every_way():
    group, caching = dist.new_group(), dcp.DefaultSavePlanner(enable_plan_caching=True)
    for step in (1, 2):
        dcp.save(sharded(step), storage_writer=Writer(label=f"step-{step}"), planner=caching)
    kinds = AsyncCheckpointerType
    for step, kind in enumerate([kinds.THREAD, kinds.THREAD, kinds.PROCESS, kinds.PROCESS], 3):
        state, writer = sharded(step), Writer(label=f"step-{step}")
        dcp.async_save(
            state, storage_writer=writer, process_group=group, async_checkpointer_type=kind
        )
        state["rows"].zero_()
    writer.close()
    return [load(number=number) for number in range(1, 7)]


def load_while_one_rank_has_chosen_an_older_checkpoint():
    return load(number=1 if dist.get_rank() == 1 else None)


def die_in_a_save():
    class Dying(Writer):
        def write_data(self, plan, planner):
            done = super().write_data(plan, planner)
            dist.barrier()
            if dist.get_rank() == 1:  # even with every rank's part stored
                os.kill(os.getpid(), signal.SIGKILL)
            return done

    dcp.save(sharded(7), storage_writer=Dying(label="step-7"))


def save_again():
    dcp.save(sharded(8), storage_writer=Writer(label="step-7"))
    return load()


def fail_unheard_in_the_saving_process():
    """Only one rank's server is out of reach, and nobody looks at the future."""
    writer = Writer(timeout=0, server=sys.argv[2] if dist.get_rank() == 1 else None)
    kind = AsyncCheckpointerType.PROCESS
    dcp.async_save(sharded(1), storage_writer=writer, async_checkpointer_type=kind)
    try:
        ckptserver.Client(sys.argv[2] if dist.get_rank() == 1 else None).finish("train")
    except ckptserver.Unavailable as error:
        return "background save" in str(error)


def raise_one_ranks_unheard_error_in_a_plain_save():
    client = ckptserver.Client()
    if dist.get_rank() == 1:
        with client.upload("train", background=True, run=99) as upload:
            upload.open("data").close()
    try:
        dcp.save(sharded(1), storage_writer=Writer())
    except dcp.CheckpointException as error:
        return "background save" in str(error) and load()


def save_after_a_warning_to_every_process():
    evicted, kind = ckptserver.listen_for_eviction(), AsyncCheckpointerType.PROCESS
    batches = iter(torch.utils.data.DataLoader(range(99), num_workers=1))
    for step in (1, 2):
        assert [next(batches).item() for _ in range(9)]
        dcp.async_save(
            sharded(step), storage_writer=Writer(), async_checkpointer_type=kind
        ).result()
        subprocess.run(["sh", "-c", f"trap '' TERM; kill -TERM -{os.getpid()}"], check=True)
    return evicted() and load()


if __name__ == "__main__":
    dist.init_process_group("gloo")
    results = [None] * dist.get_world_size()
    dist.all_gather_object(results, globals()[sys.argv[1]]())
    if dist.get_rank() == 0:
        print(json.dumps(results))
    dist.destroy_process_group()
