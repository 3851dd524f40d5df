"""Training under `ckpt run`. However often it is evicted, it ends with the same weights.

usage: ckpt run train --dir DIR --done-if model.pt -- python3 $PWD/train.py STEPS
"""

import os
import sys
from contextlib import suppress

import torch

import ckptserver

SAVE_EVERY = 500


def save(step, model, optimiser):
    state = {
        "step": step,
        "model": model.state_dict(),
        "optimiser": optimiser.state_dict(),
        "random": torch.get_rng_state(),
    }
    torch.save(state, "state.new")
    os.replace("state.new", "state.pt")
    with suppress(ckptserver.Unavailable, ckptserver.NoSpace):  # `ckpt run` warns, and retries
        ckptserver.commit(label=f"step-{step}")


def load(model, optimiser):
    """Returns the step to go on from."""
    if not os.path.exists("state.pt"):
        return 0
    state = torch.load("state.pt")
    model.load_state_dict(state["model"])
    optimiser.load_state_dict(state["optimiser"])
    torch.set_rng_state(state["random"])
    return state["step"]


def main(steps):
    # This only takes note: in the middle of a step, the state does not belong together.
    evicted = ckptserver.listen_for_eviction()

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(2, 64), torch.nn.Tanh(), torch.nn.Linear(64, 1))
    optimiser = torch.optim.Adam(model.parameters())
    step = load(model, optimiser)
    print(f"training from step {step}", flush=True)

    while step < steps:
        points = torch.randn(128, 2)
        loss = torch.nn.functional.mse_loss(model(points), points.prod(1, keepdim=True).sin())
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        step += 1
        stopping = evicted()
        if stopping or step % SAVE_EVERY == 0:
            save(step, model, optimiser)
        if stopping:
            return
    torch.save(model.state_dict(), "model.pt")


if __name__ == "__main__":
    main(int(sys.argv[1]))
