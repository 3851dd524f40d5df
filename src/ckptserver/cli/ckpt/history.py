"""`ckpt history`."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from ...client.results import RunInfo
from ...config.units import format_size, format_time
from ...model.fields import Fields
from ...model.names import plural
from ...model.runs.progress import OVER
from . import options
from .display import local_time, show

_STORED = ("store", "ok")
_SENTENCES = {
    "commit": "committed {what}",
    "reject": "{user} rejected {what}",
    "unreject": "{user} took back the rejection of {what}",
    "pin": "pinned {what} as {pin}",
    "unpin": "took the pin {pin} off {what}",
    "keep": "set the count of checkpoints to keep to {keep}",
    "damage": "{what} was found damaged: {detail}",
    "parts-dropped": "{detail}",
    "copy": "{user} copied {what} to {target}",
    "finish": "finished",
    "remove": "{user} removed {what}",
    "expire": "the job expired",
}


def history(arguments: list[str]) -> None:
    parser = options.command(
        "history",
        "Show each run of a job: where it ran, what it resumed from, what it stored, and how\n"
        "much work was lost when it was evicted.",
        "ckpt history sim",
        "ckpt history sim --json",
    )
    parser.add_argument("job", metavar="JOB")
    flags = parser.parse_args(arguments)
    with options.connect(flags) as client:
        runs = client.history(flags.job)
    lines = [line for run in runs for line in (*_run_lines(run), "")]
    show(flags, runs, [*lines, totals(runs)], is_data=True)


def _run_lines(run: RunInfo) -> Iterator[str]:
    system = f" ({run.platform['os']})" if "os" in run.platform else ""
    origin = f"resumed from checkpoint {run.resumed_from}" if run.resumed_from else "from the start"
    yield f"run {run.run} on {run.host or 'an unknown host'}{system}, {origin}"
    yield from (f"  {local_time(time)}  {sentence}" for time, sentence in happenings(run))
    if lost := lost_text([run]):
        yield f"  work lost: {lost}"


def happenings(run: RunInfo) -> Iterator[tuple[float | None, str]]:
    """Each with its time."""
    stores = [each for each in run.events if (each["event"], each.get("outcome")) == _STORED]
    whole = {each.get("label") for each in stores if "number" in each}
    for events in _by_line(run.events):
        last, sentence = events[-1], _sentence(events, run.host)
        stored_part = (last["event"], last.get("outcome")) == _STORED and "part" in last
        if stored_part and last.get("label") not in whole:
            sentence += "; no checkpoint, since the other parts have not come"
        yield last["time"], sentence
    if run.lost_at_most is not None and run.ending == "replaced":
        yield run.ended, "replaced by a newer run"


def _by_line(events: list[Fields]) -> list[list[Fields]]:
    """A transfer's retries share a line, and so do a step's parts, whatever comes between."""
    lines: list[list[Fields]] = []
    steps: dict[object, tuple[list[Fields], set[int]]] = {}
    for _, alike in groupby(events, _likeness):
        first, *retries = alike
        if first.get("outcome") != "ok" or "part" not in first:
            lines.append([first, *retries])
            continue
        line, ranks = steps.get(step := (first["event"], first.get("label")), ([], set()))
        if not line or (first["part"] in ranks and any("number" in each for each in line)):
            line, ranks = steps[step] = [], set()
            lines.append(line)
        line.append(first)
        ranks.add(first["part"])
    places = {id(event): place for place, event in enumerate(events)}
    return sorted(lines, key=lambda line: places[id(line[-1])])


def _likeness(event: Fields) -> object:
    kind, outcome = event["event"], event.get("outcome")
    if outcome not in (None, "ok"):
        return kind, outcome, event.get("host"), event.get("number"), event.get("part")
    return id(event)


def _sentence(events: list[Fields], run_host: str | None) -> str:
    event = events[-1]
    number = max(each.get("number") or 0 for each in events)
    what = f"checkpoint {number}" if number else "the job"
    if event["event"] == "start":
        return "started"
    if event["event"] == "leave":
        return f"{event.get('ending')}" + (f": {event['detail']}" if "detail" in event else "")
    if event["event"] == "overdue":
        waited = f"no new checkpoint for {format_time(event.get('seconds') or 0)}"
        over = event.get("cause") == OVER
        return "saving new work again" if over else f"OVERDUE: {waited}: {event.get('detail')}"
    if event["event"] not in ("store", "restore"):
        facts = {"user": event.get("user", "someone"), "detail": event.get("detail"), "what": what}
        facts |= {name: event.get(name) for name in ("pin", "keep", "target")}
        return _SENTENCES.get(event["event"], "{kind}").format(kind=event["event"], **facts)
    elsewhere = len(events) == 1 and event.get("host", run_host) != run_host
    where = f" on {event['host']}" if elsewhere else ""
    if event.get("outcome") != "ok":
        return _failure(event, where) + (f" ({len(events)} times)" if events[1:] else "")
    what = what if number else "an upload that waits for its commit"
    what += f" ({event['label']})" if "label" in event else ""
    size = format_size(sum(each.get("expected") or 0 for each in events))
    if "part" in event:
        # The history loses lines, so a store notes how far its whole step has come.
        fullest = max(reversed(events), key=lambda each: each.get("arrived") or 0)
        count = fullest.get("arrived") or len({each["part"] for each in events})
        size = format_size(fullest["step_bytes"]) if "step_bytes" in fullest else size
        parts = plural(count, "part") if count > 1 else f"part {event['part']}"
        if number and count < (event.get("parts") or 0):
            what += f" in {event['parts']:,} parts; this line counts {parts}"
        else:
            what = f"{parts} of {what if number else event.get('label')}"
    seconds = format_time(max(each.get("seconds") or 0 for each in events))
    if "source" in event:
        what += f", a copy of checkpoint {event.get('source_number')} of {event['source']}"
    if event.get("browse"):
        return f"looked into {what}{where}: {format_size(event.get('bytes') or 0)} read"
    return f"{event['event']}d {what}{where}: {size} in {seconds}"


def _failure(event: Fields, where: str) -> str:
    if event.get("outcome") == "not-found":
        return f"found no checkpoint to restore{where}"
    what = f" of part {event['part']}" if "part" in event else ""
    what += f" of checkpoint {event['number']}" if "number" in event else ""
    moved = format_size(event.get("bytes") or 0)
    moved += f" of {format_size(event['expected'])}" if event.get("expected") else ""
    detail = f" ({event['detail']})" if "detail" in event else ""
    return f"{event['event']}{what} FAILED{where} after {moved}: {event.get('outcome')}{detail}"


def lost_text(runs: Sequence[RunInfo]) -> str | None:
    if all(run.lost_at_most is None for run in runs):
        return None
    at_least = sum(run.lost_at_least or 0 for run in runs)
    least, most = format_time(at_least), format_time(sum(run.lost_at_most or 0 for run in runs))
    if least == most:
        return most
    return f"{least} to {most}" if at_least else f"at most {most}"


def totals(runs: list[RunInfo]) -> str:
    """The server shortens a long history, but the numbers of runs and checkpoints tell the rest."""
    stored = sum(len(run.checkpoints) for run in runs)
    numbers = [number for run in runs for number in (run.resumed_from or 0, *run.checkpoints)]
    all_runs, all_stored = runs_ever(runs), max(stored, *numbers, 0)
    text = f"{plural(all_runs, 'run')}, {plural(all_stored, 'checkpoint')}"
    if shortened := (all_runs, all_stored) != (len(runs), stored):
        text += f"; the history shows {len(runs):,} and {stored:,} of them"
    lost = lost_text(runs)
    return f"{text}; work lost{' in those runs' * shortened}: {lost}" if lost else text


def runs_ever(runs: list[RunInfo]) -> int:
    """The oldest starts go first. A later gap is no loss: a removal or a repair skips numbers."""
    starts = (run.run for run in runs if any(each["event"] == "start" for each in run.events))
    if (oldest := next(starts, None)) is None:
        return len(runs)
    earlier = [run for run in runs if run.run < oldest]
    skipped = sum(run.ending in ("removed", "expired") for run in earlier)
    return len(runs) + max(oldest - 1 - skipped - sum(run.run > 0 for run in earlier), 0)
