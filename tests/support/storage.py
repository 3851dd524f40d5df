"""Using a storage as the service does."""

import os
from contextlib import closing
from functools import partial

from ckptserver.model import job as rules
from ckptserver.model.blocks import BLOCK_SIZE as MIB
from ckptserver.model.blocks import digest_of
from ckptserver.model.manifest import ManifestWriter, read_entries
from ckptserver.model.names import Job
from ckptserver.model.summary import Summary, encode_summary
from ckptserver.model.tree import FILE, FOLDER, Entry
from ckptserver.storage.interface import Origin

JOB = Job("alice", "sim")


def fill(upload, files, /, job=JOB, reuse=False, base=None, **facts):
    """Writes and seals. A file of None is a folder."""
    manifest = ManifestWriter(10_000)
    for path, content in files.items():
        kind = FOLDER if content is None else FILE
        manifest.add_entry(Entry(kind, path, 0o700, 0, len(content or b"")))
        if content is None:
            upload.add_folder(path)
            continue
        upload.begin_file(path, len(content))
        for offset in range(0, len(content), MIB):
            block = content[offset : offset + MIB]
            manifest.add_block(len(block), digest_of(block))
            if reuse:
                origin = base and Origin(base, path, offset)
                upload.reuse(offset, len(block), digest_of(block), origin)
            elif block == bytes(MIB):
                upload.write_zeros(offset, MIB)
            else:
                upload.write(offset, block, digest_of(block))
            upload.flush()
        upload.end_file(manifest.end_file())
    sizes = manifest.files, manifest.size, manifest.size, manifest.length, manifest.digest
    summary = Summary(str(job), os.urandom(8).hex(), 0, 1.0, None, {}, {}, {}, *sizes)
    summary = summary._replace(**facts)
    upload.add_manifest(manifest.take() + encode_summary(summary))
    upload.seal()
    return summary


def store(storage, files, job=JOB, keep=2, upload_id=None, **how):
    upload = open_upload(storage, job, upload_id or os.urandom(8).hex())
    try:
        summary = fill(upload, files, job, **how)
        state = storage.update(job, partial(rules.commit, summary=summary, keep=keep), upload)
    finally:
        upload.close(keep=False)
    return state.number_of(summary.upload)


def contents(reader):
    files = {}
    with closing(reader):
        for entry in read_entries(reader.manifest()):
            files[entry.path] = None
            if entry.kind == FILE:
                with open(reader.open_file(entry.path), "rb") as file:
                    files[entry.path] = b""
                    while (done := len(files[entry.path])) < entry.size:
                        ready = reader.fetch(entry.path, done, entry.size - done)
                        assert min(MIB, entry.size - done) <= ready <= entry.size - done
                        files[entry.path] += os.pread(file.fileno(), ready, done)
    return files


def start(storage, job=JOB, key="key"):
    return storage.update(job, partial(rules.start, key=key, reopen=False, now=1.0))


def open_upload(storage, job, upload_id):
    (upload := storage.claim_upload(job, upload_id)).open()
    return upload
