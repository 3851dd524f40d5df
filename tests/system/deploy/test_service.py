"""install.sh and the unit, under a real systemd. The tests share one installed machine."""

import re
from contextlib import ExitStack

import pytest

from tests.support.deploy import needs_containers, run
from tests.support.manual import blocks
from tests.support.servers import eventually
from tests.system.deploy.machine import booted, in_memory, mounted

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600), needs_containers]

INSTALL = "/checkout/deploy/systemd/install.sh"
SPOOL = "/srv/ckpt"
CONFIG = "/etc/ckptserver/server.toml"
OVERRIDE = "/etc/systemd/system/ckptserver.service.d/override.conf"
ROUND_TRIP = """
cd "$(mktemp -d)"
head -c 9000000 /dev/urandom > state
ckpt store sim state
ckpt restore sim --to back
cmp state back/state
"""


@pytest.fixture(scope="module")
def disk():
    """A file system of the tests' own, so that it can be frozen."""
    with in_memory() as folder:
        run("mkfs.ext4", "-q", folder / "image", "200M")
        with mounted("-o", "loop", folder / "image") as disk:
            yield disk


@pytest.fixture(scope="module")
def installed(disk):
    with booted(f"{disk}:{SPOOL}") as machine:
        machine.sh(f"useradd alice; {INSTALL} {SPOOL}; systemctl enable ckptserver")
        yield machine


@pytest.fixture
def machine(installed):
    installed.sh("systemctl start ckptserver")
    yield installed
    print(installed.journal()[-3000:])
    installed.sh(f"systemctl stop ckptserver; rm -f {OVERRIDE}; systemctl daemon-reload")


def test_systemd_finds_nothing_to_say_about_the_installed_unit(machine):
    verified = machine.attempt("systemd-analyze verify ckptserver.service")
    assert (verified.returncode, verified.stdout, verified.stderr) == (0, "", "")


def test_the_daemon_is_confined(machine):
    pid = machine.service("MainPID")
    status = dict(line.split(":\t") for line in machine.sh(f"cat /proc/{pid}/status").splitlines())
    assert status["Uid"].split() == [machine.sh("id -u ckptserver")] * 4
    assert (status["Seccomp"], status["NoNewPrivs"], int(status["CapBnd"], 16)) == ("2", "1", 0)
    inside = f"nsenter --target {pid} --mount touch"
    assert "Read-only" in machine.attempt(f"{inside} /var/lib/elsewhere").stderr
    machine.sh(f"{inside} {SPOOL}/lock")


def test_local_users_are_told_apart_and_tokens_work(machine):
    machine.sh(f"runuser -u alice -- sh -ec '{ROUND_TRIP}'")
    assert machine.attempt("runuser -u alice -- ckpt ls root/sim").returncode == 5
    machine.sh(f"export CKPT_TOKEN=$(ckptserver token bob --config {CONFIG}); {ROUND_TRIP}")
    assert {"alice/sim", "bob/sim"} <= set(re.findall(r"job=(\S+)", transfer_log(machine)))


def transfer_log(machine):
    return machine.sh(f"cat {SPOOL}/TransferLog")


def test_the_confined_daemon_has_its_process_metrics_and_enough_descriptors(machine):
    fetch = "import urllib.request as u; print(u.urlopen('http://127.0.0.1:5655/metrics').read())"
    assert r"\nprocess_resident_memory_bytes " in machine.sh(f'python3 -c "{fetch}"')

    def open_files(pid):
        soft, hard = machine.sh(f"grep 'open files' /proc/{pid}/limits").split()[3:5]
        return int(soft), int(hard)

    # A container may be allowed less than the unit asks for.
    assert open_files(machine.service("MainPID"))[0] == min(open_files(1)[1], 524288)


def test_direct_io_and_calls_through_ctypes_work_under_the_units_restrictions(machine):
    (machine.root / "opt/probe.py").write_text(f"""
import mmap, os
from ckptserver.system.disk.pagecache import is_cached
from ckptserver.system.accounts import account_name
from ckptserver.system.process import give_back_memory
direct = os.open("{SPOOL}", os.O_TMPFILE | os.O_RDWR | os.O_DIRECT)
assert os.write(direct, mmap.mmap(-1, 1 << 20)) == 1 << 20
cached = os.open("{SPOOL}", os.O_TMPFILE | os.O_RDWR)
os.write(cached, bytes(1 << 20))
assert is_cached(cached, 0, 1 << 20) and not is_cached(direct, 0, 1 << 20)
assert account_name(54321) == "54321"
give_back_memory()
print("the probe passed")
""")
    override(machine, "ExecStartPre=/opt/ckptserver/bin/python /opt/probe.py")
    eventually(lambda: "the probe passed" in machine.journal())


def override(machine, *lines):
    (machine.root / OVERRIDE[1:]).write_text("\n".join(["[Service]", *lines, ""]))
    machine.sh("systemctl daemon-reload; systemctl restart ckptserver")


def test_a_reload_keeps_the_process_and_a_stop_is_clean(machine):
    pid = machine.service("MainPID")
    machine.sh("systemctl reload ckptserver")
    eventually(lambda: '"reloaded"' in machine.journal())
    eventually(lambda: machine.service("SubState") == "running")
    assert machine.service("MainPID") == pid
    machine.sh("systemctl stop ckptserver")
    assert (machine.service("Result"), machine.service("ExecMainStatus")) == ("success", "0")


def test_the_watchdog_restarts_a_daemon_whose_disk_hangs(machine, disk):
    override(machine, "WatchdogSec=4s", "RestartSec=0")
    pid = machine.service("MainPID")
    with ExitStack() as stack:
        stack.callback(run, "fsfreeze", "--unfreeze", disk)
        run("fsfreeze", "--freeze", disk)
        eventually(lambda: "in write_through" in machine.journal(), 60)
        assert "Watchdog timeout" in machine.journal()
    eventually(lambda: machine.service("MainPID") not in ("0", pid), 60)
    machine.sh(ROUND_TRIP)


def test_a_wrong_setting_is_named_and_not_tried_again(machine):
    with pytest.raises(AssertionError, match="failed"):
        override(machine, "Environment=CKPTSERVER_KEEP=many")
    assert machine.service("SubState") == "failed"
    eventually(lambda: "CKPTSERVER_KEEP: 'many'" in machine.journal())


def test_neither_a_start_nor_an_upgrade_makes_a_spool_in_a_bare_mount_point(machine):
    machine.sh("systemctl stop ckptserver")
    with ExitStack() as stack:
        machine.sh(f"mount -t tmpfs -o uid=$(id -u ckptserver) none {SPOOL}")
        stack.callback(machine.sh, f"umount {SPOOL}")
        machine.sh(INSTALL)
        assert machine.attempt("systemctl start ckptserver").returncode != 0
        eventually(lambda: "is its disk mounted?" in machine.journal())
        assert machine.sh(f"ls -A {SPOOL}") == ""
    eventually(lambda: machine.service("SubState") == "running", 60)


def test_an_upgrade_restarts_the_service_and_keeps_settings_tokens_and_checkpoints(machine):
    token = machine.sh(f"ckptserver token carol --config {CONFIG}")
    machine.sh(f"echo 'keep = 7' >> {CONFIG}; export CKPT_TOKEN={token}; {ROUND_TRIP}")
    machine.sh("echo stale > /opt/ckptserver/lib/python3.11/site-packages/ckptserver/py.typed")
    machine.sh(INSTALL)
    assert machine.sh("cat /opt/ckptserver/lib/*/site-packages/ckptserver/py.typed") == ""
    assert re.search(r'"keep": ?7\b', machine.sh("ckpt status --json"))
    machine.sh(f"CKPT_TOKEN={token} ckpt verify sim")
    assert "names the spool already" in machine.attempt(f"{INSTALL} /srv/other").stderr


@pytest.mark.parametrize(
    ("spool", "cause"),
    [
        ("/var", "holds other files"),
        ("/etc/passwd", "not a folder"),
        ("ckpt", "absolute path"),
        ("''", "absolute path"),
        ("'/srv/a b'", "absolute path"),
        ("/home/ckpt", "cannot see"),
        ("/srv/roots", "another user's"),
    ],
)
def test_a_first_install_refuses_an_unfit_spool(installed, spool, cause, stack):
    installed.sh(f"ckptserver init --spool /srv/roots; mv {CONFIG} /etc/aside")
    stack.callback(installed.sh, f"mv /etc/aside {CONFIG}")
    refused = installed.attempt(f"{INSTALL} {spool}")
    assert refused.returncode == 1
    assert cause in refused.stderr


def test_logrotate_turns_the_transfer_log_over_beside_the_running_daemon(machine):
    for _ in range(2):
        machine.sh(f"{ROUND_TRIP} logrotate --force /etc/logrotate.d/ckptserver")
    machine.sh(ROUND_TRIP)
    assert len(transfer_log(machine).splitlines()) == 2
    machine.sh(f"test -s {SPOOL}/TransferLog.1; test -s {SPOOL}/TransferLog.2.gz")


def test_the_manuals_backup_can_be_put_back(machine):
    _upgrade, back_up, put_back = (
        block.replace("/var/ckpt", SPOOL) for block in blocks("admin/operations", "sh")
    )
    machine.sh(f"{ROUND_TRIP} {back_up}")
    saved = machine.sh("ckpt cat sim state | md5sum")
    machine.sh(f"systemctl stop ckptserver; find {SPOOL} -mindepth 1 -delete; {put_back}")
    assert machine.sh("ckpt cat sim state | md5sum") == saved
    machine.sh(ROUND_TRIP)
