"""What a scenario has seen, as lines of text that two versions can be compared by."""

# Programs branch on the values of these fields. Of any other, only the type is a fact.
WORDS = {"cause", "check", "code", "ending", "event", "features", "level", "outcome", "state"}
_TYPES = {bool: "flag", int: "number", float: "number", str: "text", list: "list", dict: "object"}


def shape(where, value, key=None):
    """The facts about a JSON value. A null says only that its field is there."""
    yield where
    if value is not None:
        yield f"{where} is {_TYPES[type(value)]}"
    if isinstance(value, dict):
        for name, each in value.items():
            yield from shape(f"{where}.{name}", each, name)
    elif isinstance(value, list):
        for each in value:
            yield from shape(f"{where}[]", each, key)
    elif isinstance(value, str) and key in WORDS:
        yield f"{where} = {value}"


def assert_kept(released, current):
    assert released, "the scenario saw nothing of the release"
    gone = sorted(set(released) - set(current))
    assert not gone, "the release has these, and the checkout does not:\n" + "\n".join(gone)
