"""Which parts of the package may import which."""

import ast
from importlib.util import resolve_name
from pathlib import Path

import ckptserver

ROOT = Path(ckptserver.__file__).parent
BASE = {"model", "config", "protocol", "system"}
MAY_IMPORT = {
    "model": set(),
    "config": {"model"},
    "protocol": {"model"},
    "system": {"model"},
    "storage": {"model", "config", "system"},
    "service": BASE | {"storage"},
    "daemon": BASE | {"storage", "service"},
    "client": BASE,
    "runner": BASE | {"client"},
    "integrations": BASE | {"client"},
    "cli": BASE | {"storage", "service", "daemon", "client", "runner", "integrations"},
}


def imported_by(part):
    found = set()
    for path in (ROOT / part).rglob("*.py"):
        package = ".".join(path.parent.relative_to(ROOT.parent).parts)
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                found |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                module = resolve_name("." * node.level + (node.module or ""), package)
                found |= {f"{module}.{alias.name}" for alias in node.names}
    return [name.split(".") for name in found]


def test_imports_point_one_way():
    assert {path.parent.name for path in ROOT.glob("*/__init__.py")} == set(MAY_IMPORT)
    for part, allowed in MAY_IMPORT.items():
        used = {name[1] for name in imported_by(part) if name[0] == "ckptserver"}
        assert used - {part, "_version"} <= allowed, part


def test_the_inner_parts_know_no_network():
    for part in ("model", "config", "protocol", "system/disk", "storage"):
        assert not {name[0] for name in imported_by(part)} & {"socket", "ssl", "trio"}, part
