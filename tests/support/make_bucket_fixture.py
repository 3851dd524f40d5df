"""Writes a small bucket as a tar file: `python -m tests.support.make_bucket_fixture FILE`.

Run it once for each new format. The files of earlier formats stay as they are, for ever.
"""

import io
import sys
import tarfile
import tempfile
from pathlib import Path

from ckptserver.storage.bucket.opening import connect
from tests.support.servers import ThreadServer
from tests.support.spools import put


def fill(client):
    put(client, "whole", b"whole")
    run = client.start("ranks", key="first").number
    for label, ranks in (("one", (0, 1, 2)), ("two", (0, 2))):
        for rank in ranks:
            put(client, "ranks", f"{label} {rank}".encode(), label=label, part=(rank, 3), run=run)


def main(file):
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(scratch, "bucket")).mkdir()
        flags = "--remote", folder.as_uri(), "--key-file", Path(scratch, "spool/key")
        with ThreadServer(Path(scratch, "spool"), *flags) as server:
            fill(server.client())
        bucket = connect(folder.as_uri(), 60)
        with tarfile.open(file, "x:gz") as archive:
            for each in bucket.objects("", None):
                member, content = tarfile.TarInfo(each.name), bucket.get(each.name).content
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))


if __name__ == "__main__":
    main(sys.argv[1])
