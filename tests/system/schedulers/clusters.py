"""One-host clusters of the real schedulers. Each has its own folder and ports."""

import re
import shutil
from pathlib import Path

from tests.support.clusters import Cluster
from tests.support.manual import blocks


class Slurm(Cluster):
    def start(self):
        root, self.munge_socket = self.root, self.root / "munge.socket"
        self.env["SLURM_CONF"] = str(root / "slurm.conf")
        self.call("mungekey", "--create", "--keyfile", root / "munge.key")
        files = (f"--{name}-file={root}/munge.{name}" for name in ("key", "pid", "seed"))
        self.daemon("munged", "--foreground", f"--socket={self.munge_socket}", *files)
        self.wait(self.munge_socket.exists)
        (root / "slurm.conf").write_text(f"""
            ClusterName=test
            SlurmctldHost=localhost(127.0.0.1)
            SlurmctldPort={self.port}
            SlurmdPort={self.port + 1}
            SlurmUser=root
            MailProg=/bin/true
            AuthInfo=socket={self.munge_socket},cred_expire=10
            StateSaveLocation={root}/state
            SlurmdSpoolDir={root}/slurmd
            SlurmctldPidFile={root}/slurmctld.pid
            SlurmdPidFile={root}/slurmd.pid
            ProctrackType=proctrack/linuxproc
            TaskPlugin=task/none
            SelectType=select/cons_tres
            SelectTypeParameters=CR_CPU
            SlurmdParameters=config_overrides
            ReturnToService=2
            SchedulerParameters=sched_interval=1,batch_sched_delay=0
            PreemptType=preempt/partition_prio
            PreemptMode=REQUEUE
            NodeName=localhost NodeAddr=127.0.0.1 CPUs=4
            PartitionName=batch Nodes=localhost Default=YES PriorityTier=1
            PartitionName=graceful Nodes=localhost PriorityTier=1 GraceTime=60
            PartitionName=urgent Nodes=localhost PriorityTier=2 PreemptMode=OFF
        """)
        self.daemon("slurmctld", "-D")
        self.daemon("slurmd", "-D")
        self.wait(lambda: "idle" in self.attempt("sinfo").stdout)
        self.callback(self.attempt, "scancel", "--full", "--signal=KILL", "--user=alice")

    def submit(self, *flags, script=None, user="alice", env=None):
        (self.home / "job.sh").write_text(script or blocks("jobs/slurm", "sh")[0])
        env = self.server.env() if env is None else env
        return self.call("sbatch", "--parsable", *flags, "job.sh", user=user, env=env)

    def show(self, job):
        return dict(re.findall(r"(\w+)=(\S*)", self.call("scontrol", "show", "job", job)))

    def is_empty(self):
        return not self.call("squeue", "--noheader")


class GridEngine(Cluster):
    def start(self):
        root = self.root / "sge"
        self.env |= {"SGE_ROOT": str(root), "SGE_CELL": "default"}
        self.env |= {"SGE_QMASTER_PORT": str(self.port), "SGE_EXECD_PORT": str(self.port + 1)}
        self._install(root)
        self.daemon("/usr/lib/gridengine/sge_qmaster", env={"SGE_ND": "1"})
        self.wait(lambda: self.attempt("qconf", "-sh").returncode == 0)
        self.call("qconf", "-as", "localhost")
        self.daemon("/usr/lib/gridengine/sge_execd", env={"SGE_ND": "1"})
        self._configure("-Msconf", self.call("qconf", "-ssconf"), schedule_interval="0:0:1")
        self._configure("-Ackpt", *blocks("jobs/grid-engine", "text"))
        queue = {"qname": "batch", "hostlist": "localhost", "slots": 4, "tmpdir": self.scratch}
        self._configure(
            "-Aq", self.call("qconf", "-sq"), **queue, pe_list="NONE", load_thresholds="NONE"
        )
        self.call("qconf", "-aattr", "queue", "ckpt_list", "ckptserver", "batch")

    def _install(self, root):
        packaged, common = Path("/usr/share/gridengine"), root / "default/common"
        for folder in (common, root / "db", root / "qmaster/job_scripts", root / "execd"):
            folder.mkdir(parents=True)
        for name in ("bin", "lib", "util", "utilbin"):
            (root / name).symlink_to(f"/var/lib/gridengine/{name}")
        (common / "act_qmaster").write_text("localhost\n")
        spools = {"spooling_params": root / "db", "qmaster_spool_dir": root / "qmaster"}
        (common / "bootstrap").write_text(
            _with((packaged / "default-bootstrap").read_text(), spools)
        )
        # It knows a job's processes by a group id, which two clusters must not share.
        gids = 50000 + 100 * self.number
        settings = {"execd_spool_dir": root / "execd", "gid_range": f"{gids}-{gids + 99}"}
        settings |= {"mailer": "/bin/true", "administrator_mail": "none"}
        settings |= {"load_report_time": "00:00:05"}
        (root / "conf").write_text(
            _with((packaged / "default-configuration").read_text(), settings)
        )
        self.call("/usr/lib/gridengine/spoolinit", "berkeleydb", "libspoolb", root / "db", "init")
        for defaults in (
            ("configuration", root / "conf"),
            ("complexes", packaged / "util/resources/centry"),
            ("usersets", packaged / "util/resources/usersets"),
            ("managers", "root", "sgeadmin"),
        ):
            self.call("/usr/lib/gridengine/spooldefaults", *defaults)
        self.call("chown", "-R", "sgeadmin", root)

    def _configure(self, option, text, **settings):
        (self.root / "settings").write_text(_with(text, settings) + "\n")
        self.call("qconf", option, self.root / "settings")

    def submit(self, *flags, script=None):
        (self.home / "job.sh").write_text(script or blocks("jobs/grid-engine", "sh")[0])
        passed = {name: self.env[name] for name in ("PATH", "CKPT_CONFIG")} | self.server.env()
        variables = ",".join(f"{name}={value}" for name, value in passed.items())
        # As a login shell, sh would replace the PATH.
        flags = ("-terse", "-v", variables, "-S", shutil.which("dash"), *flags)
        return self.call("qsub", *flags, "job.sh", user="alice").partition(".")[0]

    def reschedule(self, job):
        # Sent straight back to its own host, a job can be lost by Grid Engine.
        self.call("qhold", job)
        self.call("qmod", "-rj", job)
        self.wait(lambda: "the job is unfinished" in self.output())
        self.wait(lambda: not any(self.root.glob("sge/execd/*/active_jobs/*")))
        self.call("qrls", job)

    def is_empty(self):
        return not self.call("qstat", "-u", "*")


def _with(text, settings):
    for key, value in settings.items():
        text, count = re.subn(rf"^{key} .*", f"{key} {value}", text, flags=re.M)
        assert count == 1, key
    return text
