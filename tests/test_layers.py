"""The shape of the package: which parts may use which, and how large a folder may grow."""

import ast
from functools import cache
from importlib.util import resolve_name
from pathlib import Path

import pytest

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
    "integrations": BASE | {"client", "runner"},
    "cli": BASE | {"storage", "service", "daemon", "client", "runner", "integrations"},
}
MOST_MODULES = 13
NAMED_TUPLE = {"_replace", "_asdict", "_make"}


def nodes(path):
    return parsed(path.read_bytes())


@cache
def parsed(source):
    return [*ast.walk(ast.parse(source))]


def package_of(path, root):
    return list(path.parent.relative_to(root.parent).parts)


def imports(path, root):
    for node in nodes(path):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            relative = "." * node.level + (node.module or "")
            module = resolve_name(relative, ".".join(package_of(path, root)))
            yield from ([*module.split("."), alias.name] for alias in node.names)


def imported_by(part, root=ROOT):
    return [name for path in (root / part).rglob("*.py") for name in imports(path, root)]


def folders(root):
    return sorted({path.parent for path in root.rglob("*.py")})


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def is_own(attribute):
    return isinstance(attribute.value, ast.Name) and attribute.value.id in ("self", "cls")


def defined_in(folder):
    for path in folder.glob("*.py"):
        for node in nodes(path):
            match node:
                case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                    yield node.name
                case ast.Name(ctx=ast.Store()):
                    yield node.id
                case ast.Attribute(ctx=ast.Store()) if is_own(node):
                    yield node.attr


def foreign_private_names(root):
    for folder in folders(root):
        allowed = {*defined_in(folder), *NAMED_TUPLE, "_exit"}
        for path in folder.glob("*.py"):
            for node in nodes(path):
                foreign = isinstance(node, ast.Attribute) and not is_own(node)
                if foreign and is_private(node.attr) and node.attr not in allowed:
                    yield f"{path}:{node.lineno} uses {node.attr}"
            package = package_of(path, root)
            for name in imports(path, root):
                foreign = name[0] == root.name and package not in (name[:-1], name[:-2])
                if foreign and any(map(is_private, set(name) - {"_version"})):
                    yield f"{path} imports {'.'.join(name)}"


def crowded_folders(root):
    for folder in folders(root):
        if sum(path.stem != "__init__" for path in folder.glob("*.py")) > MOST_MODULES:
            yield folder


def undescribed_packages(root):
    for folder in folders(root):
        init = folder / "__init__.py"
        if not (init.exists() and ast.get_docstring(ast.parse(init.read_bytes()))):
            yield folder


def back_ends_in_the_service(root):
    for name in imported_by("service", root):
        shared = ["interface"], ["usage"], ["arrivals"]
        if name[:2] == [root.name, "storage"] and name[2:3] not in shared:
            yield ".".join(name)


def test_imports_point_one_way():
    assert {path.parent.name for path in ROOT.glob("*/__init__.py")} == set(MAY_IMPORT)
    for part, allowed in MAY_IMPORT.items():
        used = {name[1] for name in imported_by(part) if name[0] == "ckptserver"}
        assert used - {part, "_version"} <= allowed, part


def test_integrations_use_only_the_programs_side_of_the_runner():
    """A framework's callback is part of the program, and commits as any program does."""
    used = {name[2] for name in imported_by("integrations") if name[:2] == ["ckptserver", "runner"]}
    assert used == {"commit"}


def test_the_inner_parts_know_no_network():
    for part in ("model", "config", "protocol", "system/disk", "storage"):
        assert not {name[0] for name in imported_by(part)} & {"socket", "ssl", "trio"}, part


CHECKS = [foreign_private_names, crowded_folders, undescribed_packages, back_ends_in_the_service]


@pytest.mark.parametrize("check", CHECKS)
def test_the_source_has_no(check):
    assert list(check(ROOT)) == []


SOUND = {
    "__init__.py": '"""All."""',
    "storage/__init__.py": '"""Storage."""',
    "service/__init__.py": '"""The service."""',
    "service/a.py": "from ..storage.interface import S\nfrom .b import _f\nx._f, x._replace",
    "service/b.py": "def _f(self): self._mine",
    **{f"storage/m{index}.py": "def _g(): ..." for index in range(MOST_MODULES)},
}


@pytest.mark.parametrize(
    ("check", "path", "text"),
    [
        (foreign_private_names, "service/c.py", "x._g()"),
        (foreign_private_names, "service/c.py", "x._g = 1"),
        (foreign_private_names, "service/c.py", "super()._g()"),
        (foreign_private_names, "service/c.py", "from ..storage.interface import _g"),
        (crowded_folders, "storage/more.py", ""),
        (undescribed_packages, "service/__init__.py", ""),
        (undescribed_packages, "service/new/a.py", ""),
        (back_ends_in_the_service, "service/c.py", "from ..storage import m0"),
        (back_ends_in_the_service, "service/c.py", "import ckptserver.storage.spool.storage"),
    ],
)
def test_each_check_finds_its_fault_and_no_other_does(tmp_path, check, path, text):
    root = tmp_path / "ckptserver"
    for name, content in (SOUND | {path: text}).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(content)
    assert [each for each in CHECKS if list(each(root))] == [check]
