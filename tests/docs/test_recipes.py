import re

from tests.support.manual import ROOT, recipes


def test_each_recipe_of_the_guide_is_taken_by_a_test():
    source = "".join(path.read_text() for path in (ROOT / "tests").rglob("*.py"))
    taken = {title for _, title in re.findall(r"""\brecipe\(\s*(["'])(.+?)\1""", source)}
    assert taken == set(recipes())
