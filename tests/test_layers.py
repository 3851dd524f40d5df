"""Which parts of the package may import which."""

import ast
from importlib.util import resolve_name
from pathlib import Path

import ckptserver

ROOT = Path(ckptserver.__file__).parent
BASE = {"model", "protocol", "disk", "host"}
MAY_IMPORT = {
    "model": set(),
    "protocol": {"model"},
    "disk": {"model"},
    "host": {"model"},
    "spool": {"model", "disk"},
    "remote": {"model", "disk", "spool"},
    "service": {"model", "disk"},
    "server": BASE | {"spool", "remote", "service"},
    "client": BASE,
    "runner": {"model", "disk", "client"},
    "htcondor": {"model", "disk", "client"},
    "cli": BASE | {"htcondor", "runner", "spool", "remote", "service", "server", "client"},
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
        assert used - {part} <= allowed, part


def test_the_inner_parts_know_no_network():
    for part in ("model", "protocol", "disk", "spool"):
        assert not {name[0] for name in imported_by(part)} & {"socket", "ssl", "trio"}, part
