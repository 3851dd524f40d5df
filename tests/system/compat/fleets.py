"""Servers of any versions on one bucket."""

from ckptserver.storage.bucket.opening import connect
from tests.system.compat.users import User
from tests.system.compat.versions import Daemon


class Fleet:
    def __init__(self, folder, stack, env, monkeypatch):
        self.folder, self._stack, self._listen = folder, stack, {}
        self.env = env | {"CKPTSERVER_KEY_FILE": str(folder / "key")}
        for name, value in env.items():
            monkeypatch.setenv(name, value)
        self.bucket = connect(env["CKPTSERVER_REMOTE"], 60)

    def start(self, version, name):
        """A server comes back with its spool and its port."""
        flags = "--collect-after", "2s", "--keep", 99, *self._listen.get(name, ())
        daemon = self._stack.enter_context(
            Daemon(version, self.folder / name, *flags, env=self.env)
        )
        self._listen[name] = "--listen", daemon.address
        return daemon

    def user(self, version, *daemons):
        addresses, token = [each.address for each in daemons], daemons[0].admin("token", "alice")
        return User([version], self.folder / "alice", addresses, token, {"CKPT_TIMEOUT": "300s"})

    def data_ids(self, job):
        return {each.name.split("/")[0] for each in self.bucket.objects(f"data/alice/{job}", None)}
