"""What a run finds: samples, and the targets that they are held against."""

import json
import operator
import statistics
from dataclasses import asdict, dataclass, field
from pathlib import Path

RELATIONS = {
    "at most": operator.le,
    "under": operator.lt,
    "at least": operator.ge,
    "over": operator.gt,
}


@dataclass
class Target:
    """`value` is None if something that it needs was skipped. A mere ratio has no `relation`."""

    what: str
    value: float | None
    relation: str | None
    limit: float | None
    unit: str

    @property
    def verdict(self) -> str:
        if self.value is None:
            return "skipped"
        if self.relation is None:
            return ""
        return "met" if RELATIONS[self.relation](self.value, self.limit) else "MISSED"


@dataclass
class Row:
    """One piece of work, with each contender's samples or the reason why it has none."""

    title: str
    unit: str
    samples: dict[str, list[float]] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    targets: list[Target] = field(default_factory=list)
    charted: bool = False

    def add(self, name: str, sample: float) -> None:
        self.samples.setdefault(name, []).append(sample)

    def median(self, name: str) -> float | None:
        return statistics.median(self.samples[name]) if name in self.samples else None

    def ratio(self, above: str, below: str) -> float | None:
        top, bottom = self.median(above), self.median(below)
        return None if top is None or bottom is None else top / bottom

    def expect(
        self, what: str, value: float | None, relation: str, limit: float, unit: str = "x"
    ) -> None:
        self.targets.append(Target(what, value, relation, limit, unit))

    def note(self, what: str, ratio: float | None) -> None:
        self.targets.append(Target(what, ratio, None, None, "x"))


@dataclass
class Outcome:
    """One scenario in one run. Its ratios hold only within it, so runs merge by whole outcomes."""

    scenario: str
    machine: str
    commit: str
    quick: bool
    seconds: float = 0.0
    rows: list[Row] = field(default_factory=list)
    skipped: str | None = None
    failed: str | None = None


def save(outcomes: list[Outcome], path: Path) -> None:
    path.write_text(json.dumps([asdict(outcome) for outcome in outcomes], indent=1) + "\n")


def load(path: Path) -> list[Outcome]:
    def row(fields: dict) -> Row:
        return Row(**fields | {"targets": [Target(**target) for target in fields["targets"]]})

    return [
        Outcome(**fields | {"rows": [*map(row, fields["rows"])]})
        for fields in json.loads(path.read_text())
    ]
