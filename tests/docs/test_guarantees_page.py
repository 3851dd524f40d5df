"""docs/guarantees.md rests on tests that exist."""

import re

from tests.support.manual import ROOT, page


def test_each_of_the_eight_promises_names_tests_and_they_all_exist():
    sources = "".join(path.read_text() for path in ROOT.glob("tests/**/test_*.py"))
    defined = set(re.findall(r"^(?:async )?def (test_\w+)", sources, re.M))
    promises = re.split(r"^## \d\. ", page("guarantees"), flags=re.M)[1:]
    assert len(promises) == 8
    for promise in promises:
        named = set(re.findall(r"`(test_\w+)`", promise))
        assert named
        assert named - defined == set()
