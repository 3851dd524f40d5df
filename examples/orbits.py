"""A job that checkpoints: it follows a small star cluster, and resumes where it was killed.

The orbits are chaotic, so a resumed run ends like an undisturbed one only if every bit of the
state came back.

usage: orbits.py JOB STEPS      (the server and the token come from CKPT_SERVER and CKPT_TOKEN)
"""

import json
import random
import sys
from pathlib import Path

import ckptserver

STARS = 12
STEP_TIME = 0.002
SOFTENING = 0.0025
CHECKPOINTS = 8
STATE = Path("state.json")


def first_state():
    dice = random.Random(1)

    def points(spread):
        return [[dice.uniform(-spread, spread) for _ in range(3)] for _ in range(STARS)]

    return {"step": 0, "places": points(1), "speeds": points(0.3)}


def advance(state):
    """One step of the symplectic Euler method."""
    places, speeds = state["places"], state["speeds"]
    for (x, y, z), speed in zip(places, speeds, strict=True):
        for other_x, other_y, other_z in places:
            dx, dy, dz = other_x - x, other_y - y, other_z - z
            pull = STEP_TIME / STARS * (dx * dx + dy * dy + dz * dz + SOFTENING) ** -1.5
            speed[:] = speed[0] + pull * dx, speed[1] + pull * dy, speed[2] + pull * dz
    for place, speed in zip(places, speeds, strict=True):
        place[:] = (at + STEP_TIME * rate for at, rate in zip(place, speed, strict=True))
    state["step"] += 1


def main(job, steps):
    with ckptserver.Client() as client:
        run = client.start(job)
        if run.resume_from is None:
            state = first_state()
            print(f"run {run.number} starts at step 0", flush=True)
        else:
            client.restore(job, to=".")
            state = json.loads(STATE.read_text())
            print(f"run {run.number} resumes at step {state['step']}", flush=True)
        while state["step"] < steps:
            for _ in range(min(max(steps // CHECKPOINTS, 1), steps - state["step"])):
                advance(state)
            STATE.write_text(json.dumps(state))
            saved = client.store(job, [STATE], label=f"step-{state['step']}", run=run.number)
            print(f"checkpoint {saved.number} holds step {state['step']}", flush=True)
        client.finish(job, run=run.number)
    print("the first star ends at", *state["places"][0])


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
