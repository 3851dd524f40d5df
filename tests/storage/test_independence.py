"""The two back ends share the local disk, and neither knows the other."""

import subprocess
import sys

import pytest


@pytest.mark.parametrize(("one", "other"), [("bucket", "spool"), ("spool", "bucket")])
def test_a_back_end_does_not_import_the_other(one, other):
    program = f"""
import importlib, pkgutil, sys
import ckptserver.storage.{one} as package
for module in pkgutil.walk_packages(package.__path__, package.__name__ + "."):
    importlib.import_module(module.name)
assert "ckptserver.storage.local.disk" in sys.modules
assert "ckptserver.storage.{other}" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)
