"""The library's names and arguments, and the commands with their flags."""

import json
import re

import pytest

from tests.system.compat.facts import assert_kept
from tests.system.compat.versions import CHECKOUT, PROGRAMS

pytestmark = pytest.mark.slow

FLAG = r"(?<![\w-])--?[a-z][\w-]*"


def test_the_library_keeps_its_names_and_requires_no_more_arguments(release):
    old, new = (
        set(json.loads(each.run("python", PROGRAMS / "library.py"))) for each in (release, CHECKOUT)
    )
    assert_kept({fact for fact in old if " requires " not in fact}, new)
    calls = {fact.partition(" ")[0] for fact in old}
    assert not {fact for fact in new - old if fact.partition(" requires ")[0] in calls}


# The first release's help listed these, and using one was an error, as it still is.
ALWAYS_REFUSED = (
    "ckpt cat --json",
    "ckpt run --json",
    "ckpt commit --server",
    "ckpt commit --timeout",
)


def commands_of(version):
    """Each console script, and each subcommand that its help lists."""
    code = "import importlib.metadata as m; print(*m.distribution('ckptserver').entry_points.names)"
    for script in version.run("python", "-P", "-c", code).split():
        yield [script]
        listed = re.search(r"^\w*commands.*:\n((?:  .*\n)+)", version.run(script, "--help"), re.M)
        for name in re.findall(r"^  (\S+)", listed[1], re.M) if listed else []:
            yield [script, name]


def flags_of(version, commands):
    for command in commands:
        name, text = " ".join(command), version.run(*command, "--help")
        if text.startswith(f"usage: {name} "):
            yield f"the command {name}"
        usage = text.partition("\n\n")[0]
        for flag in re.findall(FLAG, usage):
            yield f"{name} {flag}"
        for choices in re.findall(r"\{(.*?)\}", usage):
            yield from (f"{name} {choice}" for choice in choices.split(","))
        for option in re.findall(r"^  (-\S+(?: \S+)*)", text, re.M):
            for flag, value in re.findall(f"({FLAG})( [^-])?", option):
                yield f"{name} {flag}"
                yield f"{name} {flag} takes {'a value' if value else 'no value'}"


def test_the_commands_keep_their_flags(release):
    commands = list(commands_of(release))
    assert ["ckpt", "store"] in commands
    assert ["ckptserver", "token"] in commands
    offered = {each for each in flags_of(release, commands) if not each.startswith(ALWAYS_REFUSED)}
    assert_kept(offered, flags_of(CHECKOUT, commands))
