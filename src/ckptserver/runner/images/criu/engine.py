"""CRIU, which reads a program's state from the kernel, and so carries static programs too."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ....model.errors import CheckpointError, Incompatible, Invalid
from ..engine import Engine, Note, find_command, version_of
from ..host import Host
from ..namespaces import SHARED_MEMORY, pass_on_capabilities
from ..obstacles import SOCKET
from . import files

_OLDEST = (4, 0)
_LAUNCHERS = re.compile(r"(mpirun|mpiexec|orterun|prterun|srun|aprun|jsrun)([._].*)?")
_DEFAULTS = {
    # Even with no launcher, an Open MPI program would open sockets and start a daemon.
    "OMPI_MCA_ess_singleton_isolated": "1",
    "OMPI_MCA_btl": "self",
    "OMPI_MCA_pml": "ob1",
}
_JAVA_OPTION = "-XX:+PerfDisableSharedMem"  # or else it maps a file in /tmp
_OPTIONS = (
    "--no-default-config",
    "--manage-cgroups=ignore",  # the program belongs in the new job's cgroup
    "--file-locks",
    "--cpu-cap=fpu,ins",  # its libraries have chosen their instructions
)
_DELETED_FILES = ("--ghost-limit=2047M", "--link-remap")
# Linux never goes back below 300, so CRIU's own ids stay clear of the program's.
_FIRST_PID = 1000
_ERROR = re.compile(r"Error \([^)]*\): (?:\w+: )?(.*)")
_MOST_ERRORS = 3
_NEEDS_ROOT = (
    "; only as root can CRIU carry a mapped file that has been deleted, such as a lock of Python's "
    "multiprocessing, so try --image dmtcp"
)
_NO_USER_NAMESPACE = ["0", "0", "4294967295"]


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


class Criu(Engine):
    name = "criu"
    needs_namespaces = True

    def __init__(self) -> None:
        self._command = find_command("criu", self.name)
        self.version = version_of(self._command, r"Version: (\d\S*)")
        if _numbers(self.version) < _OLDEST:
            raise CheckpointError(
                f"{self._command} is CRIU {self.version}, and --image criu needs 4.0 or later"
            )

    def check_program(self, command: list[str], executable: str) -> None:
        if _LAUNCHERS.fullmatch(name := os.path.basename(command[0])):
            raise Invalid(
                f"CRIU cannot carry {name}, which talks to its ranks over the network; have the "
                "program save for itself, with --watch-closed or --save-signal"
            )

    def check_version(self, version: str) -> None:
        if _numbers(version) > _numbers(self.version):
            raise Incompatible(f"CRIU {version} took it, and this is the older {self.version}")

    def obstacle(self, kind: str) -> str | None:
        what = "a connection" if kind == SOCKET else "a GPU or another device"
        return f"CRIU cannot carry {what}, so an image fails for as long as that is open"

    def launch(self, host: Host, command: list[str], env: Mapping[str, str]) -> None:
        env = {**_DEFAULTS, **env}
        if os.path.basename(command[0]) == "java":
            command = [command[0], _JAVA_OPTION, *command[1:]]
        self._examine_kernel(host)
        _skip_low_pids()
        host.start(command, env)

    @contextmanager
    def dump(self, host: Host, folder: Path) -> Iterator[Note]:
        streams = _streams(host)
        external = [f"--external={each}" for each in streams if each.startswith("file[")]
        arguments = ["dump", f"--tree={host.pid}", f"--images-dir={folder}", "--leave-stopped"]
        host.hold()
        with ExitStack() as stack:
            stack.callback(host.shield.let_go)
            threads = host.shield.hand_over()
            try:
                failure = self._criu(host, [*arguments, *_DELETED_FILES, *external])
            finally:
                stood_still = _take_back(host, threads)
            if failure:
                raise CheckpointError(failure + (_NEEDS_ROOT if "(deleted)]" in failure else ""))
            _check_spare_names(host, folder, stack)
            if not stood_still:
                raise CheckpointError("a SIGCONT made it run while its image was taken")
            modes = _folder_modes(host)
            yield {"pid": host.pid, "streams": streams, "threads": threads, "modes": modes}

    def restart(self, host: Host, folder: Path, note: Note, env: Mapping[str, str]) -> None:
        self._examine_kernel(host)
        arguments = ["restore", f"--images-dir={folder}", "--restore-detached"]
        # Either run may have one pipe for stdout and stderr. CRIU takes a descriptor only once.
        names: list[str] = note["streams"]
        fds = {name: os.dup(host.stdio[names.index(name)]) for name in set(names) - {""}}
        arguments += [f"--inherit-fd=fd[{fd}]:{name}" for name, fd in fds.items()]
        if not _is_root():
            files.set_groups(folder, os.getgid(), os.getgroups())
        with _with_modes(note["modes"]):
            if failure := self._criu(host, [*arguments, "--skip-file-rwx-check"], [*fds.values()]):
                raise CheckpointError(failure)
        for fd in fds.values():
            os.close(fd)
        host.pid = note["pid"]
        _skip_low_pids()
        _take_back(host, {int(thread): state for thread, state in note["threads"].items()})
        host.shield.let_go()

    def _examine_kernel(self, host: Host) -> None:
        """CRIU does so once. That takes time, and logs errors that are the cause of nothing."""
        self._criu(host, ["check", "--feature", "mnt_id"])

    def _criu(self, host: Host, arguments: list[str], fds: Sequence[int] = ()) -> str | None:
        """Why it has failed, if it has."""
        command = [self._command, *arguments, *_OPTIONS, f"--work-dir={host.private}"]
        command += ["--log-file=criu.log", *([] if _is_root() else ["--unprivileged"])]
        (log := host.private / "criu.log").write_bytes(b"")
        env = {"PATH": os.environ.get("PATH", os.defpath), "XDG_RUNTIME_DIR": str(host.private)}
        status, output = host.run(command, env, fds, pass_on_capabilities)
        if not status:
            return None
        said = _ERROR.findall(log.read_text(errors="replace") + output) or output.splitlines()
        errors = [each for each in dict.fromkeys(said) if "RLIMIT_NOFILE for self" not in each]
        ending = f"exited {status}" if status > 0 else f"died of signal {-status}"
        return f"criu says: {'; '.join(errors[:_MOST_ERRORS])}" if errors else f"criu {ending}"

    def pieces(self, file: Path) -> Iterator[tuple[str, int]]:
        return files.pieces(file)


def _is_root() -> bool:
    return Path("/proc/self/uid_map").read_text().split() == _NO_USER_NAMESPACE


def _folder_modes(host: Host) -> dict[str, int]:
    """Of the processes' working directories in DIR."""
    folders = {Path(f"/proc/{pid}/cwd").resolve() for pid in host.shield.processes}
    ours = (each for each in folders if each.is_relative_to(host.folder) and each.exists())
    return {str(each): each.stat().st_mode for each in ours}


@contextmanager
def _with_modes(modes: Mapping[str, int]) -> Iterator[None]:
    """CRIU insists on the same setgid bit, which a folder inherits from wherever it lies."""
    with ExitStack() as stack:
        for path, mode in modes.items():
            with suppress(OSError):
                if (now := os.stat(path).st_mode) != mode:
                    os.chmod(path, now & 0o777 | mode & 0o7000)
                    stack.callback(os.chmod, path, now & 0o7777)
        yield


def _skip_low_pids() -> None:
    Path("/proc/sys/kernel/ns_last_pid").write_text(str(_FIRST_PID))


def _check_spare_names(host: Host, folder: Path, stack: ExitStack) -> None:
    """CRIU links one to each open file that has lost one of its names, as a deleted one on NFS has.

    A restart needs them, so they must be in the checkpoint. --leave-running would remove them.
    """
    names = files.spare_names(folder)
    for name in names:
        stack.callback(name.unlink, missing_ok=True)
    for name in names:
        if not (name.is_relative_to(host.folder) or name.is_relative_to(SHARED_MEMORY)):
            raise CheckpointError(
                f"it has a deleted file of {name.parent} open, and CRIU can carry that only in the "
                "work folder"
            )


def _streams(host: Host) -> list[str]:
    """CRIU's names for the program's 0, 1 and 2, where a restart must replace them."""
    names = [os.readlink(f"/proc/self/fd/{fd}") for fd in host.stdio]
    if names[0] == os.devnull:
        names[0] = ""
    elif names[0].startswith("/"):
        mount = Path(f"/proc/self/fdinfo/{host.stdio[0]}").read_text().split("mnt_id:")[1].split()
        names[0] = f"file[{int(mount[0]):x}:{os.fstat(host.stdio[0]).st_ino:x}]"
    return names


def _take_back(host: Host, threads: Mapping[int, tuple[int, bool]]) -> bool:
    """Shield and hold the program again. With CRIU gone, it is all that runs here besides us."""
    while True:
        found = set()
        for pid in set(filter(str.isdigit, os.listdir("/proc"))) - {"1"}:
            with suppress(OSError):
                found |= set(map(int, os.listdir(f"/proc/{pid}/task")))
        if not [each for each in found - host.shield.threads if host.shield.cover(each)]:
            break
    host.hold()
    return host.shield.take_back(threads)
