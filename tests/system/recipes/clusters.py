"""One-host clusters of OpenPBS and Kubernetes. Debian has neither, so they come from the PATH."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import threading
from base64 import b64decode
from pathlib import Path

import pytest

from tests.support.carrying import family, kill
from tests.support.clusters import Cluster
from tests.support.manual import blocks


def installed(name):
    return Path(shutil.which(name) or pytest.skip(f"{name} is not on the PATH"))


class Site(Cluster):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        # The solver knows only Grid Engine's and Slurm's variables.
        real = (self.home / "solver").rename(self.root / "solver")
        (self.home / "solver").write_text(
            f"#!/bin/sh\nexport SGE_O_WORKDIR={self.home}\n"
            f"SGE_TASK_ID=$PBS_ARRAY_INDEX$JOB_COMPLETION_INDEX exec {real}\n"
        )
        (self.home / "solver").chmod(0o755)

    def names(self):
        return sorted(job.job.removeprefix("alice/") for job in self.client.jobs())


class OpenPBS(Site):
    def start(self):
        # A copy, which goes with the namespaces, since its clients need a setuid program.
        copy, spool = self.root / "pbs", self.root / "spool"
        shutil.copytree(installed("pbs_mom").parents[1], copy, symlinks=True)
        (copy / "sbin/pbs_iff").chmod(0o4755)
        if socket.gethostname() != "head":  # PBS takes no address that begins with 127
            self.call("ip", "address", "add", "192.0.2.1/32", "dev", "lo")
            socket.sethostname("head")
            Path("/run/hosts").write_text("127.0.0.1 localhost\n192.0.2.1 head\n")
            self.call("install", "--directory", "--owner=postgres", "/run/postgresql")
            self.call("mount", "-t", "tmpfs", "tmpfs", "/var/tmp")
        settings = {"EXEC": copy, "HOME": spool, "SERVER": "head"}
        settings |= {f"START_{name}": 1 for name in ("SERVER", "SCHED", "COMM", "MOM")}
        conf = self.root / "pbs.conf"
        conf.write_text("".join(f"PBS_{name}={value}\n" for name, value in settings.items()))
        self.env |= {"PBS_CONF_FILE": str(conf)}
        self.env["PATH"] = f"{copy}/bin:{copy}/sbin:{self.env['PATH']}"  # before Grid Engine's
        self.call(copy / "libexec/pbs_habitat")
        self.callback(self.attempt, "pbs_dataservice", "stop")
        for name in ("pbs_comm", "pbs_mom", "pbs_sched", "pbs_server"):
            self.daemon(name, "-N")
        self.callback(self.attempt, "qterm", "-t", "quick", "-m", "-s")
        self.wait(lambda: "state = free" in self.attempt("pbsnodes", "-a").stdout)
        self.manage("set server mailer = /bin/true", "set node head resources_available.ncpus = 4")

    def manage(self, *commands):
        for command in commands:
            self.call("qmgr", "-c", command)

    def as_alice(self, *command):
        return self.call(*command, user="alice", env=self.server.env())

    def write_script(self, job=""):
        script = blocks("jobs/pbs", "sh")[0].replace("ckpt run", f"ckpt run {job}")
        (self.home / "job.sh").write_text(script)

    def submit(self, *flags, job=""):
        self.write_script(job)
        return self.as_alice("qsub", *flags, "job.sh")

    def add_hook(self):
        (self.home / "requeue.py").write_text(*blocks("jobs/pbs", "python"))
        self.call("sh", "-ec", blocks("jobs/pbs", "sh")[-1])
        self.wait((self.root / "spool/mom_priv/hooks/requeue.PY").exists)

    def is_empty(self):
        return not self.call("qstat")


class Kubernetes(Site):
    """The real API server and Job controller. A thread stands in for the scheduler and kubelet."""

    def start(self):
        root, self.containers = self.root, {}
        for name in ("etcd", "kube-apiserver", "kube-controller-manager", "kubectl"):
            self.env["PATH"] += f":{installed(name).parent}"
        self.env["KUBECONFIG"] = str(root / "kubeconfig")
        self.daemon("etcd", f"--data-dir={root}/etcd", "--unsafe-no-fsync")
        self.call("openssl", "genrsa", "-out", root / "key", "2048")
        (root / "tokens").write_text("secret,admin,admin,system:masters\n")
        self.daemon(
            "kube-apiserver",
            "--etcd-servers=http://127.0.0.1:2379",
            "--bind-address=127.0.0.1",
            "--advertise-address=192.0.2.1",
            "--service-cluster-ip-range=198.51.100.0/24",
            f"--cert-dir={root}",
            f"--token-auth-file={root}/tokens",
            f"--service-account-key-file={root}/key",
            f"--service-account-signing-key-file={root}/key",
            "--service-account-issuer=test",
            "--disable-admission-plugins=ServiceAccount",
        )
        server = {"server": "https://127.0.0.1:6443", "certificate-authority": "apiserver.crt"}
        config = {
            "clusters": [{"name": "it", "cluster": server}],
            "users": [{"name": "it", "user": {"token": "secret"}}],
            "contexts": [{"name": "it", "context": {"cluster": "it", "user": "it"}}],
        }
        (root / "kubeconfig").write_text(json.dumps(config | {"current-context": "it"}))
        self.wait(lambda: self.attempt("kubectl", "get", "namespace", "default").returncode == 0)
        self.daemon(
            "kube-controller-manager",
            f"--kubeconfig={root}/kubeconfig",
            "--controllers=job,garbagecollector",
            "--leader-elect=false",
            "--secure-port=0",
        )
        secret = [f"--from-literal={name}={value}" for name, value in self.server.env().items()]
        self.call("kubectl", "create", "secret", "generic", "ckpt", *secret)
        self._stopping = threading.Event()
        (kubelet := threading.Thread(target=self._act_as_kubelet)).start()
        self.callback(self._stop, kubelet)

    def submit(self, *changes):
        manifest = blocks("jobs/kubernetes", "yaml")[0]
        for old, new in changes:
            assert old in manifest
            manifest = manifest.replace(old, new)
        (self.root / "job.yaml").write_text(manifest)
        self.call("kubectl", "create", "--filename", self.root / "job.yaml")

    def get(self, *what):
        return json.loads(self.call("kubectl", "get", *what, "--output=json"))

    def live_pods(self):
        return [name for name, each in self.containers.items() if each.poll() is None]

    def post(self, pod, action, kind, version, **fields):
        body = {"apiVersion": version, "kind": kind, "metadata": {"name": pod}} | fields
        (file := self.root / f"{action}.json").write_text(json.dumps(body))
        path = f"/api/v1/namespaces/default/pods/{pod}/{action}"
        self.call("kubectl", "create", "--raw", path, "--filename", file)

    def is_empty(self):
        return "completionTime" in self.get("job", "sim")["status"]

    def _stop(self, kubelet):
        self._stopping.set()
        kubelet.join()
        for each in self.containers.values():
            if each.poll() is None:
                kill(family(each.pid))
                each.wait()

    def _act_as_kubelet(self):
        warned = set()
        while not self._stopping.wait(0.3):
            for pod in self.get("pods")["items"]:
                name, deleted = pod["metadata"]["name"], "deletionTimestamp" in pod["metadata"]
                if name not in self.containers:
                    self.post(name, "binding", "Binding", "v1", target={"name": "node"})
                    self._set_status(name, "Running", running={})
                    self.containers[name] = self._run(pod)
                elif (status := self.containers[name].poll()) is None:
                    if deleted and name not in warned:
                        warned.add(name)
                        os.kill(family(self.containers[name].pid)[1], signal.SIGTERM)
                elif pod["status"]["phase"] == "Running":
                    phase = "Failed" if status else "Succeeded"
                    self._set_status(name, phase, terminated={"exitCode": status})
                elif deleted:
                    self.attempt("kubectl", "delete", "pod", name, "--force", "--wait=false")

    def _set_status(self, pod, phase, **state):
        container = {"name": "solver", "image": "solver", "state": state}
        patch = json.dumps({"status": {"phase": phase, "containerStatuses": [container]}})
        self.call("kubectl", "patch", "pod", pod, "--subresource=status", "--patch", patch)

    def _run(self, pod):
        meta, [container] = pod["metadata"], pod["spec"]["containers"]
        env = self.env | {"KUBERNETES_SERVICE_HOST": "198.51.100.1"}
        for source in container["envFrom"]:
            secret = self.get("secret", source["secretRef"]["name"])["data"]
            env |= {name: b64decode(value).decode() for name, value in secret.items()}
        env["HOSTNAME"] = pod["spec"].get("hostname", meta["name"])
        for variable in container["env"]:
            path = variable["valueFrom"]["fieldRef"]["fieldPath"]
            group, key = re.fullmatch(r"metadata\.(\w+)\['(.*)'\]", path).groups()
            env[variable["name"]] = meta[group].get(key, "")
        # Each container has files of its own, at the same paths.
        (own := self.scratch / meta["name"]).mkdir()
        (work := self.root / "work").mkdir(exist_ok=True)
        paths = {"/app/solver": self.home / "solver", "/tmp/work": work}
        command = ["unshare", "--pid", "--fork", "--mount-proc", "sh", "-ec"]
        command += [f'mount --bind {own} {work}; exec "$@"', "-"]
        command += [paths.get(word, word) for word in container["command"]]
        with (self.home / f"{meta['name']}.out").open("w") as log:
            return subprocess.Popen(command, env=env, stdout=log, stderr=log, cwd="/")
