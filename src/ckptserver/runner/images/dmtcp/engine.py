"""Starting a program under DMTCP, taking its image, and restarting it."""

import os
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ....model.errors import CheckpointError, Incompatible, Invalid
from ..engine import Engine, Note, find_command, version_of
from ..host import Host
from ..obstacles import SOCKET
from . import gaps, images
from .coordinator import FIRST_PID
from .dumper import Dumper
from .session import Session

# Its messages to the coordinator change from one series to the next.
_SERIES = "4.2"
_REMOTE_LAUNCHERS = re.compile(r"srun|aprun|jsrun|ssh|rsh")
_DEFAULTS = {
    # Even with no launcher, an Open MPI program would start a daemon, and look at the disks in a
    # way that DMTCP takes for an error.
    "OMPI_MCA_ess_singleton_isolated": "1",
    "HWLOC_COMPONENTS": "-linuxio",
}


class Dmtcp(Engine):
    name = "dmtcp"
    needs_namespaces = False
    own_descriptors = gaps.OWN_DESCRIPTORS

    def __init__(self) -> None:
        self._launcher = find_command("dmtcp_launch", self.name)
        self._restarter = find_command("dmtcp_restart", self.name)
        self.version = version_of(self._launcher, r"\(DMTCP\) (\d\S*)")
        if not self.version.startswith(f"{_SERIES}."):
            raise CheckpointError(
                f"{self._launcher} is DMTCP {self.version}, and --image dmtcp needs {_SERIES}"
            )

    def check_program(self, command: list[str], executable: str) -> None:
        if why := gaps.out_of_reach(executable):
            raise Invalid(
                f"DMTCP cannot carry {command[0]}, which {why}; give it a 64-bit program that is "
                "linked dynamically and is not setuid, or try --image criu"
            )
        if _REMOTE_LAUNCHERS.fullmatch(name := os.path.basename(command[0])):
            raise Invalid(
                f"DMTCP cannot follow what {name} starts; have the program save for itself, with "
                "--watch-closed or --save-signal"
            )

    def check_version(self, version: str) -> None:
        """An image holds DMTCP's library, which works together with the installed one."""
        if version != self.version:
            raise Incompatible(f"DMTCP {version} took it, and this is {self.version}")

    def obstacle(self, kind: str) -> str | None:
        if kind == SOCKET:
            return "DMTCP restores a connection only if both its ends are in the program"
        return "DMTCP opens a device anew at a restart, so a GPU's state is lost"

    def launch(self, host: Host, command: list[str], env: Mapping[str, str]) -> None:
        program = os.path.join(host.cwd, command[0]) if "/" in command[0] else command[0]
        if not shutil.which(program):
            host.start(command, env)  # this fails, and says why
        session = self._begin(host)
        env = session.environment({**_DEFAULTS, **env})
        if self._build_plugin(host, session.plugin):
            plugins = (str(session.plugin), env.get("DMTCP_PLUGIN"))
            env["DMTCP_PLUGIN"] = ":".join(filter(None, plugins))
        host.start([self._launcher, *session.flags, "--no-gzip", *command], env)
        session.wait(lambda: session.coordinator.has_started)
        session.log.is_reporting = True

    def _begin(self, host: Host, restarting: int = 0) -> Session:
        self._session = Session(host, restarting)
        self._dumper = Dumper(self._session)
        return self._session

    def _build_plugin(self, host: Host, plugin: Path) -> bool:
        compiler = shutil.which("cc")
        if not compiler or re.search(r"[\s:]", str(plugin)):  # LD_PRELOAD is split at these
            return False
        source = str(Path(__file__).with_name("plugin.c"))
        headers = Path(self._launcher).resolve().parents[1] / "include"
        command = [compiler, "-shared", "-fPIC", f"-I{headers}", "-o", str(plugin), source]
        return not host.run(command)[0]

    @contextmanager
    def dump(self, host: Host, folder: Path) -> Iterator[Note]:
        try:
            descriptors = self._dumper.hold()
            self._collect(folder)
            yield {"descriptors": descriptors}
        finally:
            self._session.coordinator.release()

    def _collect(self, folder: Path) -> None:
        scratch = self._session.host.scratch
        for written in list(scratch.glob(f"ckpt_*{images.SUFFIX}.temp")):
            written.rename(folder / f"{images.virtual_pid(written)}{images.SUFFIX}")
            written.touch()  # the process renames it as it goes on
        for copies in list(scratch.glob("ckpt_*_files")):  # of deleted and shared files
            copies.rename(folder / copies.name)
        with suppress(FileNotFoundError):
            shutil.copy(self._session.plugin, folder)

    def restart(self, host: Host, folder: Path, note: Note, env: Mapping[str, str]) -> None:
        if host.folder != host.earlier_folder:
            raise Incompatible(
                f"the program knows its folder as {host.earlier_folder}, and it is {host.folder} "
                "here; without user namespaces, every run needs the same --dir"
            )
        files = [folder / f"{pid}{images.SUFFIX}" for pid in note["descriptors"]]
        for file in files:
            images.check_whole(file)
            images.set_first(file, images.virtual_pid(file) == FIRST_PID)
        for each in set(folder.iterdir()) - set(files):
            each.rename(host.scratch / each.name)
        session = self._begin(host, restarting=len(files))
        coordinator, log = session.coordinator, session.log
        command = [self._restarter, *session.flags, "--no-strict-checking", *map(str, files)]
        with _folders_of_deleted(t for had in note["descriptors"].values() for t in had.values()):
            host.start(command, session.environment(env))
            # The first process would wait for ever for one that has failed.
            session.wait_while_busy(
                lambda: coordinator.is_held() or coordinator.has_lost_one or log.error()
            )
        if not coordinator.is_held():
            session.wait(log.error, 1)
            error, how = log.error(), "has died" if coordinator.has_lost_one else "is stuck"
            raise CheckpointError(f"DMTCP says: {error}" if error else f"a process {how}")
        for virtual, had in note["descriptors"].items():
            has = gaps.descriptors(coordinator.pids[int(virtual)])
            for fd, target in had.items():
                if int(fd) not in has:
                    raise CheckpointError(f"DMTCP has not restored descriptor {fd}, for {target}")
        coordinator.release()
        log.is_reporting = True

    def pieces(self, file: Path) -> Iterator[tuple[str, int]]:
        if file.suffix == images.SUFFIX:
            yield f"process-{file.stem}", 0
            for address, offset in images.windows(file):
                yield f"memory-{file.stem}-{address:x}", offset


@contextmanager
def _folders_of_deleted(targets: Iterable[str]) -> Iterator[None]:
    """DMTCP makes a deleted file anew where it was, though that folder may have gone too."""
    with ExitStack() as stack:
        for target in filter(re.compile(r"/.* \(deleted\)").fullmatch, targets):
            for folder in reversed(Path(target).parents):
                with suppress(OSError):
                    folder.mkdir()
                    stack.callback(_remove_if_empty, folder)
        yield


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
