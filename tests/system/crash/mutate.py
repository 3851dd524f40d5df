"""Removes each fsync from a copy of the source in turn, and demands that a test then fails."""

import ast
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[3]
_SYNC = re.compile(
    r"os\.f(data)?sync|(.*\.)?(_?sync_\w+|_sync|syncfs|(?<!munge\.)seal)"
    r"|self\._\w+\.sync|self\._batch\.add"
)
# No test of the order of calls covers these; docs/guarantees.md says so.
_UNCOVERED = re.compile(r"/bucket/|/storage/move\.py|/runner/|/daemon/disk\.py")
_ORDER = "tests/storage/spool/test_sync_order.py"
_TESTS = [
    "tests/storage/spool/test_lone_syncs.py",
    "tests/storage/spool/test_syncfs.py",
    _ORDER,
    "tests/storage/spool/test_pending_sync_order.py",
    "tests/storage/spool/test_full_disk.py",
    "tests/client/test_odd_file_systems.py",
    "tests/daemon/condor_wire/test_durability.py",
]


def mutants(source):
    """The line number, the call, and the source without that call."""
    lines = source.splitlines(keepends=True)
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Call) and _SYNC.fullmatch(ast.unparse(node.func)):
            start = sum(map(len, lines[: node.lineno - 1])) + node.col_offset
            end = sum(map(len, lines[: node.end_lineno - 1])) + node.end_col_offset
            yield node.lineno, ast.unparse(node), source[:start] + b"None" + source[end:]


def first_failure(copy, *options):
    command = [sys.executable, "-m", "pytest", "-xq", "--tb=no", "-pno:cacheprovider"]
    command += ["-m", "not slow"]  # the lengthy tests too
    env = os.environ | {"PYTHONPATH": str(copy), "PYTHONDONTWRITEBYTECODE": "1"}
    run = subprocess.run(
        [*command, *options, *_TESTS], cwd=ROOT, env=env, capture_output=True, text=True
    )
    if run.returncode not in (0, 1):
        sys.exit(run.stdout + run.stderr)
    return re.search(r"^(?:FAILED|ERROR) \S+::(\w+)", run.stdout, re.M)[1] if run.returncode else ""


def main(only=""):
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, "src")
        shutil.copytree(ROOT / "src", copy)
        if failed := first_failure(copy):
            sys.exit(f"{failed} fails with every fsync in place")
        outcomes = []
        for file in sorted(each for each in copy.rglob("*.py") if re.search(only, str(each))):
            if _UNCOVERED.search(str(file.relative_to(copy))):
                continue
            source = file.read_bytes()
            # The likeliest tests go first, which saves most of the time.
            likely = {"restore": "restore or synced", "ballast": "ballast", "syncbatch": "batch"}
            likely["condor_wire"] = "later_grant"
            hint = likely.get(file.parent.name) or likely.get(file.stem)
            for line, call, mutant in mutants(source):
                file.write_bytes(mutant)
                failed = (hint and first_failure(copy, "-k", hint)) or first_failure(copy)
                outcomes.append(bool(failed))
                place = f"{file.relative_to(copy)}:{line}"
                print(f"{place} {call}: {failed or 'NO TEST FAILED'}", flush=True)
            file.write_bytes(source)
    print(f"{sum(outcomes)} of {len(outcomes)} removals failed a test")
    return 0 if outcomes and all(outcomes) else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
