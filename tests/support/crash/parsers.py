"""What must hold of the parsers for any bytes. Hypothesis and atheris both call these."""

import itertools
from contextlib import suppress

from ckptserver.model import paths
from ckptserver.model.errors import CheckpointError, Damaged
from ckptserver.model.fields import load
from ckptserver.model.manifest import read_digests, read_entries
from ckptserver.model.record import parse_record
from ckptserver.model.summary import checksummed, decode_summary, encode_summary
from ckptserver.protocol import frames


def split(data, cuts):
    edges = [0, *sorted(cut % (len(data) + 1) for cut in cuts), len(data)]
    return [data[start:end] for start, end in itertools.pairwise(edges)]


def decode_frames(chunks):
    """The frames of a stream, and last the code of its error if it has one."""
    decoder, found, greeted, header = frames.Decoder(), [], False, None
    try:
        for chunk in chunks:
            decoder.feed(chunk)
            greeted = greeted or decoder.take_magic()
            while greeted:
                peeked = None if header else decoder.peek_frame()
                header = header or decoder.take_header()
                if header is None or (payload := decoder.take(header.length)) is None:
                    break
                assert peeked in (None, (header, payload))
                found.append((header, payload))
                header = None
    except CheckpointError as error:
        found.append(error.code)
    return found


def decode_manifest(chunks):
    """The entries, or None if the manifest is refused."""
    try:
        return list(read_entries(chunks))
    except Damaged:
        return None


def check_frames(data, cuts):
    assert decode_frames(split(data, cuts)) == decode_frames([data])


def check_message(data, cuts):
    ((header, payload),) = decode_frames(
        split(frames.MAGIC + frames.data_frame(data or b" ", frames.MESSAGE), cuts)
    )
    with suppress(CheckpointError):
        message = frames.parse_message(header, payload)
        assert load(frames.message_frame(message)[frames.HEADER_SIZE :]) == message


def check_manifest(data, cuts):
    entries = decode_manifest([data])
    assert decode_manifest(split(data, cuts)) == entries
    folders = {b""}
    for entry in entries or ():
        assert {b"", b".", b".."}.isdisjoint(entry.path.split(b"/"))
        assert b"\0" not in entry.path + entry.target
        assert entry.path.rpartition(b"/")[0] in folders
        if entry.kind == "folder":
            folders.add(entry.path)
    with suppress(CheckpointError):
        read_digests(split(data, cuts))


def check_summary(data, cuts):
    with suppress(Damaged):
        decode_summary(data)
    try:
        # No fuzzer would guess the checksum.
        summary = decode_summary(checksummed(load(data)))
    except CheckpointError:
        return
    assert decode_summary(encode_summary(summary)) == summary


def check_record(data, cuts):
    with suppress(CheckpointError):
        parse_record(load(data))


def check_path(data, cuts):
    assert paths.from_text(paths.to_text(data).encode().decode()) == data


CHECKS = (check_frames, check_message, check_manifest, check_summary, check_record, check_path)
