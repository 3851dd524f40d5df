"""Writing results out: into a run's own folder, and into the manual."""

from pathlib import Path

from .. import results
from ..processes import Failed
from ..results import Outcome
from ..scenarios import SCENARIOS
from . import chart, text

_BEGIN, _END = "<!-- figures: written by `make bench` -->\n", "<!-- end of figures -->\n"


def write_run(outcomes: list[Outcome], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    results.save(outcomes, folder / "results.json")
    (folder / "results.md").write_text(text.markdown(outcomes, targets=True))
    (folder / "chart.svg").write_text(chart.svg(outcomes))


def publish(outcomes: list[Outcome], checkout: Path) -> None:
    """Replace these scenarios' figures in the manual, and keep the others."""
    if any(outcome.quick for outcome in outcomes):
        raise Failed("the figures of a --quick run mean nothing, so they are not published")
    page, record = checkout / "docs/performance.md", checkout / "bench/published.json"
    before, _, rest = page.read_text().partition(_BEGIN)
    _, found, after = rest.partition(_END)
    if not found:
        raise Failed(f"{page} lacks the lines {_BEGIN.strip()} and {_END.strip()}")
    newest = {}
    for outcome in [*(results.load(record) if record.exists() else []), *outcomes]:
        # A machine that cannot run a scenario does not erase its figures. A failure does.
        if not (outcome.skipped and outcome.scenario in newest):
            newest[outcome.scenario] = outcome
    merged = [newest[name] for name in SCENARIOS if name in newest]
    results.save(merged, record)
    page.with_suffix(".svg").write_text(chart.svg(merged))
    table = text.markdown(merged, targets=False)
    figures = f"![ckptserver beside its peers](performance.svg)\n\n{table}"
    page.write_text(f"{before}{_BEGIN}{figures}{_END}{after}")
