"""Prints pip constraints that pin each dependency to the oldest release in pyproject.toml."""

import re
import sys
import tomllib
from pathlib import Path

project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
extras = [each for name, each in project["optional-dependencies"].items() if name != "dev"]
floors = {}
for group in (project["dependencies"], *extras):
    for requirement in group:
        if not (match := re.match(r"([\w-]+)>=([\w.]+)", requirement)):
            sys.exit(f"{requirement} declares no floor; write it as NAME>=VERSION")
        floors[match[1].replace("-", "_")] = f"{match[1]}=={match[2]}"

# The test tools and the indirect dependencies stay as they are in development.
for line in Path("constraints.txt").read_text().splitlines()[1:]:
    print(floors.pop(line.partition("==")[0].replace("-", "_"), line))
print(*floors.values(), sep="\n")
