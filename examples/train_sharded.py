"""A sharded model that every rank saves straight to the server, while the training goes on.

usage: ckpt run train -- torchrun --standalone --nproc-per-node 4 train_sharded.py STEPS

It resumes with any number of ranks. With the same number, it ends with the same weights however
often it is evicted.
"""

import hashlib
import sys

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

import ckptserver
from ckptserver.integrations.dcp import Reader, Writer

SAVE_EVERY = 20


def state_of(model, optimiser, step):
    weights, moments = get_state_dict(model, optimiser)
    return {"model": weights, "optimiser": moments, "step": step}


def resume(model, optimiser):
    """Returns the step to go on from."""
    try:
        reader = Reader()
    except ckptserver.NotFound:  # an outage raises Unavailable, and never looks like this
        return 0
    state = state_of(model, optimiser, 0)
    dcp.load(state, storage_reader=reader)
    set_state_dict(
        model, optimiser, model_state_dict=state["model"], optim_state_dict=state["optimiser"]
    )
    return state["step"]


def any_rank(flag):
    dist.all_reduce(count := torch.tensor(int(flag)))
    return bool(count)


def main(steps):
    warned = ckptserver.listen_for_eviction()
    dist.init_process_group("gloo")
    saving = dist.new_group(backend="gloo")  # or a save's messages would mix with the training's

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(2, 64), torch.nn.Tanh(), torch.nn.Linear(64, 1))
    fully_shard(model)
    optimiser = torch.optim.Adam(model.parameters())
    step = resume(model, optimiser)
    if dist.get_rank() == 0:
        print(f"training from step {step}", flush=True)

    while step < steps:
        torch.manual_seed(step * dist.get_world_size() + dist.get_rank())
        points = torch.randn(128, 2)
        torch.nn.functional.mse_loss(model(points), points.prod(1, keepdim=True).sin()).backward()
        optimiser.step()
        optimiser.zero_grad()
        step += 1
        evicted = any_rank(warned())
        if evicted or step % SAVE_EVERY == 0 or step == steps:
            state, writer = state_of(model, optimiser, step), Writer(label=f"step-{step}")
            saved = dcp.async_save(state, storage_writer=writer, process_group=saving)
            if evicted or step == steps:
                saved.result()
        if evicted:
            sys.exit(85)

    weights = torch.cat([each.full_tensor().detach().flatten() for each in model.parameters()])
    if dist.get_rank() == 0:
        print("weights", hashlib.sha256(weights.numpy().tobytes()).hexdigest())
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]))
