"""The manual's tables and code blocks, for comparing them with the code."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def page(name):
    return (ROOT / "docs" / f"{name}.md").read_text()


def tables(name, *titles):
    """The rows, as lists of cells, of each of the page's tables whose columns begin with these."""
    for text in re.findall(r"(?:^\|.*\n)+", page(name), re.M):
        head, _, *rows = (
            [cell.strip() for cell in row[1:-1].split("|")] for row in text.splitlines()
        )
        if tuple(head[: len(titles)]) == titles:
            yield rows


def table(name, *titles):
    [rows] = tables(name, *titles)
    return rows


def codes(cell):
    """What a cell has in backticks."""
    return re.findall(r"`([^`]+)`", cell)


def first_column(name, *titles):
    return [code for row in table(name, *titles) for code in codes(row[0])]


def blocks(name, language):
    found = re.findall(rf"^```{language}\n(.*?)^```$", page(name), re.M | re.S)
    assert found, f"{name}.md has no {language} block"
    return found


def recipes():
    """The command lines of the two guides to programs, by the heading that each stands under."""
    guides = page("jobs/will-my-program-work") + page("jobs/applications")
    sections = re.findall(r"^#+ (.*)\n((?s:.*?))(?=^#|\Z)", guides, re.M)
    found = {
        title: re.findall(r"^```sh\n(.*?)^```$", text, re.M | re.S) for title, text in sections
    }
    assert all(len(lines) < 2 for lines in found.values()), "each recipe needs its own heading"
    return {title: lines[0] for title, lines in found.items() if lines}


def recipe(heading, every="1s"):
    """A script for `sh -c` that becomes `ckpt run`. Only the time after --every is changed."""
    line = re.sub(r"--every \S+", f"--every {every}", recipes()[heading])
    return re.sub(r"^ckpt run", "exec ckpt run", line, flags=re.M)
