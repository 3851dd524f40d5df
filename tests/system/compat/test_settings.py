"""Environment variables and the keys of config files."""

import re
import socket

import pytest

from tests.system.compat.facts import assert_kept
from tests.system.compat.users import User
from tests.system.compat.versions import CHECKOUT, PROGRAMS, Daemon

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]

# A valid value for each kind of setting that has no default.
EXAMPLES = {
    "": "true",
    "DIR": "spool",
    "FILE": "spool/key",
    "SIZE": "1G",
    "LOW-HIGH": "9600-9699",
    "s3://BUCKET/PREFIX": "s3://bucket/prefix",
}
JOB_AD = 'ClusterId = 7\nProcId = 3\nGlobalJobId = "ap#7.3#1"\nIwd = "/submit"\n'
SCHEDULERS = [
    "SLURM_JOB_ID=9 SLURM_ARRAY_JOB_ID=7 SLURM_ARRAY_TASK_ID=2 SLURM_SUBMIT_DIR=/submit",
    "SLURM_JOB_ID=9 SLURM_CLUSTER_NAME=north SLURM_STEP_NUM_TASKS=4 SLURM_PROCID=3",
    "JOB_ID=7 SGE_CELL=north SGE_TASK_ID=2 SGE_O_WORKDIR=/submit",
    "_CONDOR_JOB_AD=job.ad",
]


def variables_and_job_names(version, folder, bucket):
    """The variables that its programs ask for, and the names that it makes of a scheduler's."""
    folder.mkdir()
    noting = {"PYTHONPATH": str(PROGRAMS), "COMPAT_VARIABLES": str(folder / "variables")}
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind("")
        env = noting | bucket | {"NOTIFY_SOCKET": "@" + systemd.getsockname()[1:].decode()}
        with Daemon(version, folder / "spool", env=env) as daemon:
            user = User([version], folder, [daemon.address], daemon.admin("token", "alice"), noting)
            (folder / "job.ad").write_text(JOB_AD)
            user.ckpt("status", env={"CKPT_TOKEN": None})
            user.ckpt("store sim job.ad")
            user.transfer(".", f"ckpt://{daemon.address}/alice/job/0000", ["job.ad"], "-upload")
            names = []
            for scheduler in SCHEDULERS:
                # With no other PATH, the commands of a real scheduler are out of its reach.
                env = dict(pair.split("=") for pair in scheduler.split()) | {"PATH": version.bin}
                name = user.ckpt("run --dir work -- /bin/sh -c", "echo $CKPT_JOB", env=env)
                names.append(name.strip())
    return set((folder / "variables").read_text().split()), names


@pytest.fixture(scope="module")
def old_and_new(release, tmp_path_factory, new_bucket):
    root = tmp_path_factory.mktemp("variables")
    return [variables_and_job_names(v, root / v.name, new_bucket()) for v in (release, CHECKOUT)]


def test_every_variable_is_still_read(old_and_new):
    (old, _), (new, _) = old_and_new
    assert {"CKPT_SERVER", "CKPTSERVER_KEEP", "SLURM_JOB_ID"} <= old
    assert_kept(old, new)


def test_a_requeued_job_gets_the_name_that_it_had(old_and_new):
    (_, old), (_, new) = old_and_new
    assert len(set(old)) == len(SCHEDULERS)
    assert new == old


def test_the_client_takes_every_key_of_its_file(release, old_and_new, tmp_path, nowhere):
    def takes(version, key):
        (config := tmp_path / "client.toml").write_text(f'{key} = "1s"')
        env = {"CKPT_CONFIG": str(config), "CKPT_SERVER": nowhere, "CKPT_TIMEOUT": "0.01s"}
        return version.run("ckpt", "status", env=env, status=None) == 4

    (variables, _), _ = old_and_new
    names = [name[5:].lower() for name in variables if name.startswith("CKPT_")]
    keys = [name for name in names if takes(release, name)]
    assert "server" in keys
    assert not takes(CHECKOUT, "unknown")
    assert_kept(keys, [key for key in keys if takes(CHECKOUT, key)])


def test_the_daemon_takes_every_key_of_its_file(release, tmp_path):
    options = release.run("ckptserver", "--help").partition("--config FILE")[2]
    lines = []
    for flag, kind, about in re.findall(r"^  --(\S+) ?(\S*)\s+(.*)", options, re.M):
        default = re.search(r"\(default (.*)\)", about)
        lines.append(f'{flag.replace("-", "_")} = "{default[1] if default else EXAMPLES[kind]}"')
    assert 'keep = "2"' in lines
    release.run("ckptserver", "init", "--spool", tmp_path / "spool")
    # Making a token reads the whole file, and neither listens nor connects.
    for more, status in (([], 0), (["unknown = 1"], 2)):
        (config := tmp_path / "server.toml").write_text("\n".join(lines + more))
        for version in (release, CHECKOUT):
            version.run("ckptserver", "token", "alice", "--config", config, status=status)
