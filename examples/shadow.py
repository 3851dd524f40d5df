"""A shadow and its starter, for a scheduler of your own. docs/jobs/own-scheduler.md explains them.

usage: shadow.py OWNER/NAME CMD...      (CKPT_TOKEN is the owner's, or an admin's)

CMD exits 85 when its folder is whole and it wants to go on, and 0 when it has finished.
"""

import multiprocessing
import subprocess
import sys
import tempfile

import ckptserver

ATTEMPTS = 3
CHECKPOINTED = 85


def starter(job, run, resume_from, command):
    """On the execute node. It exits 0 only when the job's results are durable."""
    with ckptserver.Client() as client, tempfile.TemporaryDirectory() as sandbox:
        if resume_from is not None:
            client.restore(job, to=sandbox)
        while True:
            status = subprocess.run(command, cwd=sandbox).returncode
            if status not in (0, CHECKPOINTED):
                sys.exit(1)  # what a killed program leaves is never stored
            # In the same commit as the results, so that no crash can come between the two.
            meta = {"results": "yes"} if status == 0 else {}
            client.store(job, [f"{sandbox}/."], run=run, meta=meta)
            if status == 0:
                return


def has_results(client, job):
    return any("results" in saved.meta for saved in client.list(job)[-1:])


def shadow(job, command):
    """On the submit node. It can be killed and started again at any moment."""
    with ckptserver.Client() as client:
        for _ in range(ATTEMPTS):
            try:
                run = client.start(job)  # from here on, no earlier starter can store
            except ckptserver.Finished:
                return print(f"{job} has already finished")
            if not has_results(client, job):
                print(f"run {run.number} resumes from {run.resume_from or 'nothing'}", flush=True)
                # A real shadow has this done on another node.
                work = (job, run.number, run.resume_from, command)
                node = multiprocessing.get_context("spawn").Process(target=starter, args=work)
                node.start()
                node.join()
            if has_results(client, job):
                client.finish(job, run=run.number)
                return print(f"{job} has finished")
    return sys.exit(f"{job} has failed {ATTEMPTS} times; its checkpoints are kept")


if __name__ == "__main__":
    shadow(sys.argv[1], sys.argv[2:])
