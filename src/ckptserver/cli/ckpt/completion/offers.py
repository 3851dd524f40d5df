"""What may come next on a command line, going by the command's own parser."""

import io
from argparse import REMAINDER, SUPPRESS, Action, ArgumentParser
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout, suppress
from typing import NamedTuple

from ....protocol.requests import ACTIVITIES
from .. import options
from ..main import COMMANDS, dispatch
from .names import job_names, owner_names

WORDS, FILES, FOLDERS, COMMAND = "words", "files", "folders", "command"
_JOBS = ("JOB", "FROM", "TO")
# Their FILE or PATH lies in a checkpoint, and not on this host.
_READS_CHECKPOINT = ("restore", "cat", "files")


class Offer(NamedTuple):
    kind: str = WORDS
    """The shell finds all but words itself."""
    words: Mapping[str, str] = {}
    """Each with what it means, or with empty text."""
    kept: str = ""
    """The `--option=` or the `first,` that stands before them in the same word."""
    command_at: int = 0
    """Where the other command begins. `ckpt` is word 0."""


def parser_of(command: str) -> ArgumentParser:
    with suppress(SystemExit), redirect_stdout(io.StringIO()):
        dispatch([command, "--help"])
    return options.parsers[command]


def offer_for(words: Sequence[str]) -> Offer:
    """`words` come after `ckpt`, and the last is the one being typed."""
    *before, word = words or [""]
    if before in ([], ["help"]):
        known = {name: about for name, (_, about) in COMMANDS.items()}
        return _starting(
            word, dict.fromkeys(("--help", "--version"), "") if word[:1] == "-" else known
        )
    if before[0] not in COMMANDS:
        return Offer()
    # argparse has no public list of a parser's arguments.
    actions: list[Action] = vars(parser_of(command := before[0]))["_actions"]
    by_flag = {flag: action for action in actions for flag in action.option_strings}
    waiting, given, count, rest = None, {}, 0, len(words)
    for index, each in enumerate(before[1:], 1):
        flag, has_value, value = each.partition("=")
        if waiting is not None:
            given[waiting.dest], waiting = each, None
        elif index > rest or each == "-" or not each.startswith("-"):
            count += 1
        elif each == "--":
            rest = index
        elif flag in by_flag and has_value:
            given[by_flag[flag].dest] = value
        elif flag in by_flag and by_flag[flag].nargs != 0:
            waiting = by_flag[flag]
    server, flag, has_value, value = given.get("server"), *word.partition("=")
    if rest < len(words) and (command == "run" or "--from-command" in before):
        return Offer(COMMAND, command_at=rest + 2)
    if waiting is not None:
        return _values(waiting, word, server)
    if word.startswith("-") and rest == len(words):
        if has_value and flag in by_flag:
            offer = _values(by_flag[flag], value, server)
            return offer._replace(kept=f"{flag}={offer.kept}")
        return _flags(by_flag, word)
    places = [action for action in actions if not action.option_strings]
    if places and places[-1].nargs in ("*", "+", REMAINDER):
        count = min(count, len(places) - 1)
    if count >= len(places):
        return _flags(by_flag, word) if rest == len(words) else Offer()
    offer = _values(places[count], word, server)
    return Offer() if offer.kind == FILES and command in _READS_CHECKPOINT else offer


def _starting(word: str, known: Mapping[str, str]) -> Offer:
    return Offer(words={each: about for each, about in known.items() if each.startswith(word)})


def _flags(by_flag: Mapping[str, Action], word: str) -> Offer:
    shown = {flag: each.help or "" for flag, each in by_flag.items() if each.help != SUPPRESS}
    return _starting(word, {flag: about for flag, about in shown.items() if flag[:2] == "--"})


def _values(action: Action, word: str, server: str | None) -> Offer:
    if action.choices:
        return _starting(word, dict.fromkeys(action.choices, ""))
    if action.dest == "activity":
        earlier, comma, last = word.rpartition(",")
        return _starting(last, dict.fromkeys(ACTIVITIES, ""))._replace(kept=earlier + comma)
    if action.dest == "owner":
        return _starting(word, owner_names(word, server))
    if action.dest == "job" or action.metavar in _JOBS:
        return _starting(word, job_names(word, server))
    return Offer({"DIR": FOLDERS, "FILE": FILES, "PATH": FILES}.get(str(action.metavar), WORDS))
