"""Writes a small spool as a tar file: `python -m tests.support.make_fixture FILE`.

Run it once for each new format. The files of earlier formats stay as they are, for ever.
"""

import os
import sys
import tarfile
import tempfile
from pathlib import Path

from tests.support.servers import ThreadServer
from tests.support.trees import MIB, flip_bit, make_tree

ODD_JOB = "Bob Müller/runs/7 of 9"
MTIME_NS = 1_700_000_000_123_456_789
ODD_NAME = os.fsdecode(b"100% \xff\n")


def make_source(root):
    """One of everything that a checkpoint keeps."""
    make_tree(root, {"run.sh": "#!/bin/sh\n", f"a/{ODD_NAME}": "odd", "a/empty-file": ""})
    with open(root / "sparse", "wb") as file:
        file.seek(2 * MIB)
        file.write(b"end")
    (root / "empty").mkdir()
    (root / "link").symlink_to("a/empty-file")
    (root / "dangling").symlink_to("/no/where")
    for path in root.rglob("*"):
        if not path.is_symlink():
            path.chmod(0o750 if path.is_dir() or path.name == "run.sh" else 0o640)
        os.utime(path, ns=(MTIME_NS, MTIME_NS), follow_symlinks=False)
    return f"{root}/."


def fill(server, scratch):
    client = server.client("admin", token=server.token("admin", admin=True))

    def store(job, text, **options):
        return client.store(job, make_tree(scratch / "step", {"step": text}), **options)

    client.start("alice/sim", key="first")
    store("alice/sim", "1")
    client.start("alice/sim", key="second")
    client.store("alice/sim", make_source(scratch / "all"), label="step-2", meta={"loss": "0.5"})
    for text in "123":
        store("alice/marked", text)
    client.reject("alice/marked", number=2)
    flip_bit(server.job_folder("alice/marked") / "000003/files/step")
    client.verify("alice/marked")
    store("alice/done", "result")
    client.finish("alice/done")
    client.start("alice/removed")
    store("alice/removed", "gone")
    client.remove("alice/removed")
    store(ODD_JOB, "hashed")
    store("alice/pinned", "1", keep=4)
    client.pin("alice/pinned", "paper")
    store("alice/pinned", "2", pin="best")  # which stays staged
    server.daemon.spool.reclaim()
    (scratch / "token").write_text(server.token("alice"))


def _anonymous(member):
    if member.name.startswith("spool/ballast/"):
        return None
    member.uid = member.gid = 0
    member.uname = member.gname = ""
    return member


def main(file):
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        with ThreadServer(scratch / "spool", "--keep", 3) as server:
            fill(server, scratch)
        with tarfile.open(file, "x:gz") as archive:
            for name in ("spool", "token"):
                archive.add(scratch / name, name, filter=_anonymous)


if __name__ == "__main__":
    main(sys.argv[1])
