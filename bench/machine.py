"""What a run was measured on."""

import json
import os
import platform
import re
import shutil
import subprocess
from importlib.metadata import distribution
from pathlib import Path

from .sizes import GIB

_VERSIONS = {
    "fio": (["fio", "--version"], r"fio-(\S+)"),
    "nginx": (["nginx", "-v"], r"nginx/(\S+)"),
    "rsync": (["rsync", "--version"], r"version (\S+)"),
    "curl": (["curl", "--version"], r"curl (\S+)"),
    "MinIO": (["minio", "--version"], r"(\d{4}-\d\d-\d\d)"),
    "SeaweedFS": (["weed", "version"], r"version \S+ (\S+)"),
}


def describe(scratch: Path) -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / GIB
    facts = [
        f"{len(os.sched_getaffinity(0))} cores ({model[1] if model else platform.machine()})",
        f"{memory:.0f} GiB of memory",
        _output(["findmnt", "--noheadings", "--first-only", "-o", "FSTYPE", "--target", scratch])
        or "an unknown file system",
        f"Linux {platform.release().partition('-')[0]}",
        f"Python {platform.python_version()}",
    ]
    for name, (command, pattern) in _VERSIONS.items():
        if found := re.search(pattern, _output(command)):
            facts.append(f"{name} {found[1]}")
    return ", ".join(facts)


def other_commit() -> str | None:
    """The commit that is installed in place of the checkout, if one is."""
    origin = json.loads(distribution("ckptserver").read_text("direct_url.json") or "{}")
    return origin["vcs_info"]["commit_id"][:7] if "vcs_info" in origin else None


def commit(checkout: Path) -> str:
    return other_commit() or _output(["git", "-C", checkout, "describe", "--always", "--dirty"])


def _output(command: list) -> str:
    """Empty if the program is missing or fails."""
    if shutil.which(command[0]) is None:
        return ""
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    return "" if done.returncode else done.stdout.strip()
