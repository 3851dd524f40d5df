"""The client of the HTTP peers: one curl process and one connection for a whole folder."""

import json
from pathlib import Path

from ..files import Source
from ..processes import Command

CURL = ["curl", "--disable", "--silent", "--show-error", "--fail", "--fail-early"]


def upload(source: Source, url: str, home: Path) -> Command:
    plan = _plan("upload-file", source, source.folder, url, home)
    return [*CURL, "--header", "Expect:", "--config", plan]


def download(source: Source, url: str, target: Path, home: Path) -> Command:
    return [*CURL, "--create-dirs", "--config", _plan("output", source, target, url, home)]


def _plan(option: str, source: Source, folder: Path, url: str, home: Path) -> Path:
    plan = home / "curl.conf"
    with plan.open("w") as file:
        for name in source.digests:
            path = json.dumps(str(folder / name), ensure_ascii=False)
            file.write(f'url = "{url}/{name}"\n{option} = {path}\n')
    return plan
