"""The parsers give the same answer wherever their input is split, and survive any input."""

import json

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from ckptserver import CheckpointError
from ckptserver.model import paths
from ckptserver.model.blocks import BLOCK_SIZE, block_count, block_size, digest_of
from ckptserver.model.fields import load
from ckptserver.model.limits import MAX_MESSAGE_BYTES
from ckptserver.model.manifest import ManifestWriter, checked_chunks, read_digests
from ckptserver.model.summary import checksummed, load_checksummed
from ckptserver.model.tree import Entry
from ckptserver.protocol import frames
from tests.support.crash import parsers
from tests.support.crash.parsers import decode_frames, decode_manifest, split

few = settings(max_examples=40)
cuts = st.lists(st.integers(0, 1 << 20), max_size=6)
names = st.binary(min_size=1, max_size=12).map(
    lambda name: b"n" + name.replace(b"/", b"%2F").replace(b"\0", b"\n")
)


@st.composite
def trees(draw):
    entries, parents = [], [b""]
    for name in draw(st.lists(names, max_size=6, unique=True)):
        kind = draw(st.sampled_from(["file", "folder", "link"]))
        path = draw(st.sampled_from(parents)) + name
        entry = Entry(kind, path, draw(st.integers(0, 0o7777)), draw(st.integers(-(2**63), 2**63)))
        if kind == "folder":
            parents.append(path + b"/")
        elif kind == "link":
            entry = entry._replace(target=b"../" + draw(names))
        else:
            size = draw(st.sampled_from([0, 1, 1024, 1025])) * BLOCK_SIZE + draw(st.integers(0, 1))
            digests = b"".join(digest_of(path + b"%d" % n) for n in range(block_count(size)))
            entry = entry._replace(size=size, digests=digests)
        entries.append(entry)
    return entries


def written(entries):
    writer = ManifestWriter(100)
    for entry in entries:
        writer.add_entry(entry)
        for index in range(block_count(entry.size)):
            writer.add_block(block_size(entry.size, index), entry.block(index)[1])
        writer.end_file()
    return bytes(writer.take()), writer.digest


@few
@given(trees(), cuts)
def test_a_manifest_gives_its_entries_back_however_it_is_split(entries, cuts):
    lines, digest = written(entries)
    assert decode_manifest(checked_chunks(split(lines, cuts), digest)) == entries
    held = {paths.to_text(each.path): each.digests for each in entries if each.kind == "file"}
    assert read_digests(split(lines, cuts)) == held


SMALL = [
    Entry("folder", b"\xff%", 0o755, 1),
    Entry("file", b"\xff%/f\n", 0o644, 2, 3, digests=bytes(16)),
    Entry("link", b"l", 0o777, 3, target=b"/"),
]


def test_a_manifest_may_be_split_at_each_byte_but_neither_cut_nor_changed_there():
    lines, digest = written(SMALL)
    for at in range(len(lines)):
        assert decode_manifest(checked_chunks(split(lines, [at]), digest)) == SMALL
        changed = lines[:at] + bytes([lines[at] ^ 1]) + lines[at + 1 :]
        for wrong in (lines[:at], changed):
            assert decode_manifest(checked_chunks([wrong], digest)) is None
        parsers.check_manifest(changed, [at])


def test_a_record_that_is_cut_or_changed_at_any_byte_is_refused():
    raw = checksummed({"run": 7})
    assert load_checksummed(raw) == {"run": 7}
    for at in range(len(raw)):
        for wrong in (raw[:at], raw[:at] + bytes([raw[at] ^ 1]) + raw[at + 1 :]):
            with pytest.raises(CheckpointError, match="checksum"):
                load_checksummed(wrong)


def test_a_manifest_line_past_the_limit_is_refused_however_it_is_split():
    line = json.dumps(SMALL[0].to_fields() | {"pad": "x" * MAX_MESSAGE_BYTES}).encode() + b"\n"
    for chunks in ([line], split(line, [100]), split(line, [len(line) - 1])):
        assert decode_manifest(chunks) is None


@pytest.mark.parametrize("number", ["NaN", "Infinity", "-Infinity", "1e999"])
def test_a_number_that_could_not_be_written_again_is_refused(number):
    with pytest.raises(CheckpointError, match="malformed JSON"):
        load(b'{"time":%s}' % number.encode())


@few
@given(st.lists(st.tuples(st.sampled_from([1, 2]), st.binary(min_size=1)), max_size=4))
def test_frames_come_back_wherever_the_stream_is_split(sent):
    stream = frames.MAGIC + b"".join(frames.data_frame(content, kind) for kind, content in sent)
    for at in ([], *([at] for at in range(len(stream))), range(len(stream))):
        assert [(h.kind, content) for h, content in decode_frames(split(stream, at))] == sent


lengths = st.sampled_from([0, 1, 2, BLOCK_SIZE, BLOCK_SIZE + 1, 2**32 - 1])
headers = st.builds(frames.pack_header, st.integers(0, 6), lengths, lengths, st.just(bytes(16)))


@given(st.lists(headers | st.binary(max_size=3), max_size=5), cuts)
def test_wrong_frames_get_the_same_answer_however_they_are_split(pieces, cuts):
    parsers.check_frames(frames.MAGIC + b"".join(pieces), cuts)


odd = st.sampled_from([None, True, -1, 2**63, 0.5, "", "..", "/", "a/b", "%00", "\ud800", [], {}])


@given(st.sampled_from(SMALL), st.sampled_from([*SMALL[1].to_fields(), "digests", "target"]), odd)
def test_a_wrong_field_gives_a_safe_tree_or_a_refusal(entry, field, value):
    fields = entry.to_fields() | {"digests": entry.digests.hex(), field: value}
    parsers.check_manifest(json.dumps(fields).encode() + b"\n", [9])


@given(st.binary() | st.text("%2Ffé/").map(str.encode), cuts)
@example(b"[" * 100_000 + b"\n", [])
@example(b"\xed\xb2\x80%", [])
def test_every_parser_survives_any_bytes_and_any_path_comes_back(data, cuts):
    for check in parsers.CHECKS:
        check(data, cuts)
