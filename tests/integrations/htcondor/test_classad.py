"""Reading and writing ClassAds."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ckptserver import Invalid
from ckptserver.config.classad import parse_ads, parse_lines, unparse

names = st.sampled_from(["Url", "URL", "LocalFileName", "ckpt_PluginData", "_a1"])
awkward = st.lists(st.sampled_from([*(bytes([c]) for c in b"[]{}();=\"'\\/*07 \n"), b"/*", b"//"]))
strings = st.binary(max_size=20) | awkward.map(b"".join)
literals = strings | st.booleans() | st.integers(-(1 << 63), (1 << 63) - 1)
nested = st.recursive(
    literals,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.just("Url"), inner),
    max_leaves=5,
)
ads = st.lists(st.dictionaries(names, nested, max_size=3), max_size=3)


@given(ads, st.sampled_from([b"", b"\n", b" " * 50]))
def test_what_is_written_is_read_back_and_nested_values_stay_out_of_the_way(written, between):
    text = between.join(map(unparse, written))
    assert text.isascii()
    assert parse_ads(text) == [
        {name.lower(): None if isinstance(v, list | dict) else v for name, v in ad.items()}
        for ad in written
    ]


@given(st.dictionaries(names, nested, min_size=1, max_size=3), st.data())
def test_an_ad_that_is_cut_short_is_refused(ad, data):
    text = unparse(ad)
    with pytest.raises(Invalid):
        parse_ads(text[: data.draw(st.integers(1, len(text) - 1))])


@given(strings, strings)
def test_any_bytes_give_ads_or_one_clear_error(before, after):
    try:
        found = parse_ads(b"[ a = " + before + b"]" + after)
    except Invalid as error:
        found = str(error)
    assert found.startswith("a ClassAd has ") if isinstance(found, str) else "a" in found[0]


@pytest.mark.parametrize(
    ("text", "value"),
    [
        (rb'"gr\303\274n"', "grün".encode()),
        ('"grün"'.encode(), "grün".encode()),
        (rb'"a\"b\\c\n\t\'"', b"a\"b\\c\n\t'"),
        (rb'"\\303"', rb"\303"),
        (rb'"\1018\7\477"', b"A8\a'7"),
        (b'"ckpt://a/*b*/ ]; #"', b"ckpt://a/*b*/ ]; #"),
        (b'"a" /* ] */ "b" // ]\n', b"ab"),
        (b"TRUE;", True),
        (b"-12", -12),
        (b"1 - 2", None),
        (b"1.5", None),
        (b"undefined", None),
        (b'strcat("a", x[0]) =?= y', None),
        (b'[ Url = "other"; b = { [ c = "]" ] } ]', None),
        (b"{" * 5000 + b"}" * 5000, None),
    ],
    ids=lambda case: repr(case)[:20],
)
def test_values_are_read_as_htcondor_writes_them(text, value):
    assert parse_ads(b"[ uRL = " + text + b" ][ 'a b' = 1 ]") == [{"url": value}, {"a b": 1}]


@pytest.mark.parametrize("text", [b"a = 1", b"[ a ]", b"[ a = ]", b"[ = 1 ]", b"[ a = (1] ]", b"]"])
def test_what_is_no_ad_is_refused(text):
    with pytest.raises(Invalid, match="a ClassAd has"):
        parse_ads(text)


def test_a_jobs_ad_has_an_attribute_a_line_and_keeps_its_backslashes():
    text = b'Iwd = "/a\\n \\"b\\"\\"\r\nStarts=3\n\nRank = "a" + "b"\nnonsense\n'
    assert parse_lines(text) == {"iwd": b'/a\\n "b"\\', "starts": 3, "rank": None}
