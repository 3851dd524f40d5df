"""Results in words, for the terminal and as Markdown."""

from ..results import Outcome, Row, Target


def number(value: float) -> str:
    """Three significant digits, and never an exponent."""
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}" if value >= 0.001 else "0"


def _amount(text: str, unit: str) -> str:
    return f"{text}\N{MULTIPLICATION SIGN}" if unit == "x" else f"{text} {unit}"


def _contenders(row: Row) -> list[tuple[str, str]]:
    lines = []
    for name, samples in row.samples.items():
        spread = f"{number(min(samples))} to {number(max(samples))}, n={len(samples)}"
        median = _amount(number(row.median(name)), row.unit)
        lines.append((name, f"{median} ({spread if len(samples) > 1 else 'n=1'})"))
    return lines + [(name, f"skipped: {reason}") for name, reason in row.skipped.items()]


def _measured(target: Target) -> str:
    return "none" if target.value is None else _amount(number(target.value), target.unit)


def _wanted(target: Target) -> str:
    if target.relation is None:
        return "none"
    return f"{target.relation} {_amount(f'{target.limit:g}', target.unit)}"


def trouble(outcome: Outcome) -> str | None:
    if outcome.failed:
        return f"FAILED: {outcome.failed}"
    return outcome.skipped and f"skipped: {outcome.skipped}"


def for_terminal(row: Row) -> str:
    lines = [f"    {name:<28}{figures}" for name, figures in _contenders(row)]
    lines += [
        f"    {target.verdict:<8}{target.what}: {_measured(target)}, target {_wanted(target)}"
        for target in row.targets
    ]
    return "\n".join([f"  {row.title}", *lines])


def summary(outcomes: list[Outcome]) -> str:
    verdicts = [t.verdict for outcome in outcomes for row in outcome.rows for t in row.targets]
    counts = ", ".join(f"{verdicts.count(word)} {word}" for word in ("met", "MISSED", "skipped"))
    troubles = [f"{o.scenario} {trouble(o)}" for o in outcomes if trouble(o)]
    return "\n".join([f"Targets: {counts}.", *troubles])


def markdown(outcomes: list[Outcome], *, targets: bool) -> str:
    """The targets are for whoever works on the code, so the manual goes without them."""
    table = [["Work", "Median (range, samples)", "Result", "Target"], ["---"] * 4]
    for outcome in outcomes:
        for row in outcome.rows:
            contenders = [f"{name}: {figures}" for name, figures in _contenders(row)]
            results = [f"{target.what}: **{_measured(target)}**" for target in row.targets]
            verdicts = [f"{_wanted(t)}: {t.verdict}".removesuffix(": ") for t in row.targets]
            table.append([row.title, *map("<br>".join, (contenders, results, verdicts))])
        if problem := trouble(outcome):
            table.append([f"`{outcome.scenario}`", problem, "", ""])
    lines = [_cells(*(cells if targets else cells[:-1])) for cells in table]
    for machine in dict.fromkeys(outcome.machine for outcome in outcomes):
        names = [f"`{o.scenario}`" for o in outcomes if o.machine == machine]
        which = "Measured" if len(names) == len(outcomes) else f"{', '.join(names)}: measured"
        lines += ["", f"{which} on {machine}."]
    return "\n".join(lines) + "\n"


def _cells(*cells: str) -> str:
    return "| " + " | ".join(" ".join(cell.split()).replace("|", r"\|") for cell in cells) + " |"
