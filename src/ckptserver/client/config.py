"""Where the server is and who we are: from arguments, then variables, then files."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple, TypeVar

from ..config.address import DEFAULT_PORT, format_host_port, parse_host_port
from ..config.textfile import decode_text_file, parse_settings
from ..config.units import parse_time
from ..model.errors import Denied, Invalid, reason
from ..protocol.tokens import Token, parse_token
from ..system.disk import durable

StrPath = str | os.PathLike[str]
T = TypeVar("T")

SITE_CONFIG = "/etc/ckptserver/client.toml"
_PATH_KEYS = ("token_file", "ca_file", "munge_socket")
_KEYS = ("server", "timeout", "server_user", *_PATH_KEYS)
_VARIABLES = [name.upper() for name in (*_KEYS, "token", "config")]
_OTHER_VARIABLES = ("RUN", "JOB", "RUN_SOCKET")
_DAEMON_VARIABLES = ("CKPTSERVER_CONFIG", "CKPTSERVER_MUNGE_SOCKET")
_LOOKALIKES = (
    ("client.toml", r"(?i)^(client|config|ckpt)(\.(toml|conf|cfg|ini|ya?ml|json|txt))*$"),
    ("token", r"(?i)^token(\.txt)?$"),
)


class Endpoint(NamedTuple):
    host: str
    port: int
    tls: bool

    def __str__(self) -> str:
        return format_host_port(self.host, self.port)


class Config(NamedTuple):
    endpoints: list[Endpoint]
    token: Token | None
    ca_file: str | None
    timeout: float
    server_user: str
    """The account that may hold the local socket, beside root and ourselves; for MUNGE, alone."""
    munge_socket: str | None = None
    ignored: tuple[str, ...] = ()
    """A warning for each variable or file that looks like a setting, and is none."""


def parse_servers(text: str) -> list[Endpoint]:
    endpoints = []
    for item in map(str.strip, text.split(",")):
        scheme, _, address = item.rpartition("://")
        if scheme.lower() not in ("", "ckpt", "ckpts"):
            raise Invalid(f"{item!r} is not a server; write HOST[:PORT], ckpt://... or ckpts://...")
        host, port = parse_host_port(address.removesuffix("/"), DEFAULT_PORT)
        if not address or not port or host.isdigit():  # the resolver takes 5650 for 0.0.22.18
            raise Invalid(f"the server {text!r} lacks a host or a port; write HOST or HOST:PORT")
        endpoints.append(Endpoint(host or "localhost", port, scheme.lower() == "ckpts"))
    return endpoints


def load_config(
    server: str | None,
    token: str | None = None,
    token_file: StrPath | None = None,
    ca_file: StrPath | None = None,
    timeout: str | float | None = None,
) -> Config:
    folders = _user_folders()
    # The files of settings, the strongest first.
    own = [path for each in folders if os.path.exists(path := f"{each}/client.toml")]
    named = os.environ.get("CKPT_CONFIG")
    paths = [named, *own] if named else [*own, SITE_CONFIG]
    files = {path: _read_settings(path, optional=not named) for path in paths}

    def setting(name: str, parse: Callable[[str], T], default: str) -> T:
        variable = f"CKPT_{name.upper()}"
        given = [(os.environ.get(variable), variable)]
        given += [(each.get(name), f"'{name}' in {path}") for path, each in files.items()]
        text, source = next(((text, source) for text, source in given if text), (default, ""))
        try:
            return parse(text)
        except Invalid as error:
            raise Invalid(f"{source}: {error}") from None

    # A site names a place where its users may have a token. A user names one that must be there.
    token_files = [name for path in own if (name := files[path].get("token_file"))]
    usual = [f"{each}/token" for each in reversed(folders)]
    usual.append(files[named or SITE_CONFIG].get("token_file", ""))
    token_files += filter(os.path.exists, usual)

    return Config(
        # An empty `server` is refused: it is an unset variable, and must not mean the default.
        endpoints=(
            setting("server", parse_servers, "localhost")
            if server is None
            else parse_servers(server)
        ),
        token=_find_token(token, token_file, token_files),
        ca_file=os.fspath(ca_file) if ca_file else setting("ca_file", str, "") or None,
        timeout=setting("timeout", parse_time, "5m") if timeout is None else parse_time(timeout),
        server_user=setting("server_user", str, "ckptserver"),
        munge_socket=setting("munge_socket", str, "") or None,
        ignored=(*_misspelt_variables(), *_unread_files(folders)),
    )


def _user_folders() -> list[str]:
    """Both, since a batch job often lacks the XDG_CONFIG_HOME of its user's login."""
    bases = (os.environ.get("XDG_CONFIG_HOME", ""), os.path.expanduser("~/.config"))
    folders = (os.path.join(base, "ckptserver") for base in bases if os.path.isabs(base))
    return [*{os.path.realpath(folder): folder for folder in folders}.values()]


def _misspelt_variables() -> Iterator[str]:
    """Only near misses, since jobs have variables of their own, such as CKPT_DIR."""
    for variable in os.environ:
        name = re.sub(r"^CKPT(SERVER)?_", "", variable.upper())
        ours = variable.removeprefix("CKPT_") in (*_VARIABLES, *_OTHER_VARIABLES)
        if name == variable.upper() or ours or variable in _DAEMON_VARIABLES:
            continue
        import difflib  # slow to import, and seldom needed

        for near in difflib.get_close_matches(name, _VARIABLES, 1, cutoff=0.8):
            if f"CKPT_{near}" not in os.environ:
                yield f"the variable {variable} is ignored; did you mean CKPT_{near}?"


def _unread_files(folders: list[str]) -> Iterator[str]:
    for folder in folders:
        with suppress(OSError):
            for name in sorted(os.listdir(folder)):
                meant = next((each for each, like in _LOOKALIKES if re.search(like, name)), None)
                if meant is None or os.path.exists(f"{folder}/{meant}"):
                    continue
                why = "it is a broken link" if name == meant else f"name it {meant}"
                yield f"the file {folder}/{name} is ignored; {why}"
    tokens = [path for folder in folders if os.path.exists(path := f"{folder}/token")]
    if len(tokens) > 1 and not os.path.samefile(*tokens):
        yield f"the file {tokens[0]} is ignored, since there is {tokens[1]}; keep one"


def _read_settings(path: str, optional: bool) -> dict[str, str]:
    try:
        settings = parse_settings(durable.read_file(path), path, _PATH_KEYS)
    except OSError as error:
        if isinstance(error, FileNotFoundError) and optional:
            return {}
        raise Invalid(f"cannot read {path}: {reason(error)}") from None
    for key, value in settings.items():
        if key not in _KEYS:
            raise Invalid(f"'{key}' in {path} is not a setting; use {', '.join(_KEYS)}")
        if key in _PATH_KEYS and value:
            settings[key] = os.path.join(os.path.dirname(path), os.path.expanduser(value))
    return settings


def _find_token(token: str | None, file: StrPath | None, files: list[str]) -> Token | None:
    if token:
        return _token_in(token, "the token argument")
    if not file and (token := os.environ.get("CKPT_TOKEN")):
        return _token_in(token, "CKPT_TOKEN")
    if named := file or os.environ.get("CKPT_TOKEN_FILE"):
        return _own_token(os.fspath(named))
    for name in ("CKPT_TOKEN", "CKPT_TOKEN_FILE"):
        # Going on as the local user would look for a bare job's name under another owner.
        if name in os.environ:
            raise Denied(f"{name} is set but empty; give it a value, or unset it")
    return _own_token(files[0]) if files else None


def _own_token(path: str) -> Token | None:
    try:
        return read_token(path)
    except Denied:
        # In `ckpt token > FILE`, the shell has made the file before there is a token for it.
        with suppress(OSError):
            if os.path.samestat(found := os.stat(path), os.fstat(1)) and not found.st_size:
                return None
        raise


def read_token(path: str) -> Token:
    try:
        with open(path, "rb") as file:
            return _token_in(decode_text_file(file.read(1 << 16), path), path)
    except OSError as error:
        if re.search(r"ckpt1\.[\w-]+\.[0-9a-f]{64}", path):
            raise Denied("a token was given in place of a file; put it in CKPT_TOKEN") from None
        raise Denied(f"cannot read the token file {path}: {reason(error)}") from None
    except Invalid as error:
        raise Denied(str(error)) from None


def _token_in(text: str, source: str) -> Token:
    lines = {line.partition("#")[0].strip() for line in text.splitlines()} - {""}
    if len(lines) > 1:
        raise Denied(f"{source} has {len(lines)} lines; it must hold one token, on one line")
    return parse_token("".join(lines), source)


def run_number(job: str, run: int | None) -> int | None:
    """`run`, else CKPT_RUN, unless CKPT_JOB shows that to be the run of another job."""
    text, its_job = os.environ.get("CKPT_RUN", "").strip(), os.environ.get("CKPT_JOB")
    if run is not None or not text or (its_job and not may_be_same(str(job), its_job)):
        return run
    if not (text.isascii() and text.isdigit() and len(text) < 19):
        raise Invalid(f"CKPT_RUN is {text!r}; it must be the number that `ckpt start` printed")
    return int(text)


def may_be_same(one: str, other: str) -> bool:
    """Only the server knows whose a bare name is."""
    return one in (other, other.partition("/")[2]) or other == one.partition("/")[2]
