"""Tests share code only through tests/support, so that each file can move or go by itself."""

import ast
from importlib.util import resolve_name

from tests.support.manual import ROOT


def imported_by(path, package):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def is_allowed(name, package):
    if any(part == "conftest" or part.startswith("test_") for part in name.split(".")):
        return False
    own_folder = package != "tests" and name.startswith(f"{package}.")
    return own_folder or name.startswith("tests.support.")


def test_tests_import_only_helpers_from_support_or_from_their_own_folder():
    imports = []
    for path in ROOT.glob("tests/**/*.py"):
        package = ".".join(path.parent.relative_to(ROOT).parts)
        names = [name for name in imported_by(path, package) if name.startswith("tests.")]
        imports += [(path, name, is_allowed(name, package)) for name in names]
    assert imports
    assert [(path, name) for path, name, allowed in imports if not allowed] == []
