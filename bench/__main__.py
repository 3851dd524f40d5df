"""Measure ckptserver beside its peers, and hold it against its targets."""

import argparse
import os
import signal
import sys
import time
import traceback
from pathlib import Path

from . import machine, results, sizes
from .lab import Lab
from .processes import Failed, Skipped
from .report import text
from .report.publish import publish, write_run
from .results import Outcome
from .scenarios import SCENARIOS

CHECKOUT = Path(__file__).resolve().parent.parent
BUILD = CHECKOUT / "build/bench"
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def _scenario_names(words: str) -> list[str]:
    names = words.split(",")
    for name in names:
        if name not in SCENARIOS:
            raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(SCENARIOS)}")
    return [name for name in SCENARIOS if name in names]


def _positive(word: str) -> int:
    if not word.isdecimal() or int(word) < 1:
        raise argparse.ArgumentTypeError(f"{word!r} is not a whole number above 0")
    return int(word)


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="bench", description=__doc__, epilog=f"scenarios: {', '.join(SCENARIOS)}"
    )
    add = parser.add_argument
    add("--only", type=_scenario_names, default=[*SCENARIOS], metavar="A,B", help="these scenarios")
    add("--rounds", type=_positive, metavar="N", help="in place of each scenario's own count")
    add("--scratch", type=Path, default=BUILD, metavar="DIR", help="a folder on the disk to test")
    add("--output", type=Path, metavar="DIR", help="for the results (build/bench/results/TIME)")
    mode = parser.add_mutually_exclusive_group().add_argument
    mode("--quick", action="store_true", help="small sizes and one round, as a smoke check")
    mode("--publish", action="store_true", help="put the results into docs/performance.md")
    mode(
        "--publish-from",
        type=Path,
        nargs="+",
        metavar="JSON",
        help="measure nothing, and publish earlier results; a later file wins",
    )
    options = parser.parse_args()
    if options.publish and (other := machine.other_commit()):
        parser.error(f"--publish is for the checkout, and this would measure commit {other}")
    return options


def _clean_environment() -> None:
    """Nothing of the caller's may change a setting, forbid bytecode or divert a connection."""
    for name in list(os.environ):
        if name.startswith(("AWS_", "CKPT", "MINIO_", "RSYNC_")) or name.lower().endswith("_proxy"):
            del os.environ[name]
    for name in ("PYTHONDONTWRITEBYTECODE", "PYTHONUNBUFFERED", "PYTHONPATH"):
        os.environ.pop(name, None)


def _interrupt(*_: object) -> None:
    # A second signal must not cut the clearing up short.
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    raise KeyboardInterrupt


def _measure(outcome: Outcome, options: argparse.Namespace) -> None:
    scenario, began = SCENARIOS[outcome.scenario], time.monotonic()
    rounds = options.rounds or (1 if options.quick else scenario.rounds)
    print(outcome.scenario, flush=True)
    try:
        with Lab(options.scratch, sizes.QUICK if options.quick else sizes.FULL, rounds) as lab:
            for row in scenario.measure(lab):
                outcome.rows.append(row)
                print(text.for_terminal(row), flush=True)
    except Skipped as reason:
        outcome.skipped = str(reason)
    except Failed as error:
        outcome.failed = str(error)
    except Exception as error:
        traceback.print_exc()
        outcome.failed = repr(error)
    if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
        raise KeyboardInterrupt  # a library, such as PyTorch, turned it into an error of its own
    outcome.seconds = round(time.monotonic() - began, 1)
    print(f"  {text.trouble(outcome) or f'took {outcome.seconds:.0f} s'}\n", flush=True)


def _run(options: argparse.Namespace) -> list[Outcome]:
    options.scratch.mkdir(parents=True, exist_ok=True)
    output = options.output or BUILD / "results" / time.strftime("%Y%m%d-%H%M%S")
    hardware, commit = machine.describe(options.scratch), machine.commit(CHECKOUT)
    print(f"Commit {commit}, on {hardware}.\n")
    outcomes = []
    for name in options.only:
        outcomes.append(Outcome(name, hardware, commit, options.quick))
        _measure(outcomes[-1], options)
        write_run(outcomes, output)
    print(text.summary(outcomes))
    if options.quick:
        print("The targets are for the full sizes, so these verdicts mean nothing.")
    print(f"The results are in {output}.")
    return outcomes


def _read(paths: list[Path]) -> list[Outcome]:
    outcomes = []
    for path in paths:
        try:
            outcomes += results.load(path)
        except (ValueError, TypeError, KeyError):
            raise Failed(f"{path} is not the results.json of a run") from None
    return outcomes


def main() -> int:
    """A missed target is a result. Only a failure makes the exit status 1."""
    options = _parse()
    _clean_environment()
    for number in _STOP_SIGNALS:
        signal.signal(number, _interrupt)
    try:
        outcomes = _read(options.publish_from) if options.publish_from else _run(options)
        if options.publish or options.publish_from:
            publish(outcomes, CHECKOUT)
    except (Failed, OSError) as error:
        print(f"bench: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("bench: interrupted", file=sys.stderr)
        return 130
    return int(any(outcome.failed for outcome in outcomes))


if __name__ == "__main__":
    sys.exit(main())
