"""A file's entry is written by hand, for speed."""

from hypothesis import given
from hypothesis import strategies as st

from ckptserver.model.fields import dump, load
from ckptserver.model.tree import FILE, Entry, parse_entry


@given(
    st.binary(min_size=1) | st.text(min_size=1).map(str.encode),
    st.integers(0, 0o7777),
    st.integers(-(1 << 63), 1 << 63),
    st.none() | st.integers(0, 1 << 50),
)
def test_it_is_what_the_json_library_writes(path, mode, mtime, size):
    entry = Entry(FILE, path, mode, mtime, size or 0, open_ended=size is None)
    assert entry.to_json() == dump(entry.to_fields())
    assert parse_entry(load(entry.to_json())) == entry
