"""The daemon's settings. Each is a flag, a config key and a CKPTSERVER_* variable."""

import re
from collections.abc import Callable, Iterable, Mapping
from configparser import ConfigParser
from ipaddress import IPv4Network
from typing import Any, TypeVar

from attrs import field, frozen

from ..model.errors import Invalid, failure
from ..model.names import check_owner
from .address import DEFAULT_PORT, parse_host_port
from .folder_url import folder_url
from .units import parse_age, parse_size, parse_time

T = TypeVar("T")

_METRICS_PORT = 5655
_OFF = ("off", "false", "no", "none", "never", "unlimited", "infinite")
_LOG_LEVELS = ("debug", "info", "warning", "error")
# S3 allows keys of 1024 bytes, and a store's own names take under 300.
_MAX_BUCKET_URL = 512


def parse_switch(text: str) -> bool:
    if text.lower() not in ConfigParser.BOOLEAN_STATES:
        raise Invalid(f"{text!r} is neither true nor false")
    return ConfigParser.BOOLEAN_STATES[text.lower()]


def parse_path(text: str) -> str:
    if not text or "\0" in text:
        raise Invalid(f"{text!r} is not a path")
    return text


def _remote(text: str) -> str:
    if text.lower().startswith(("file:", "/")):
        return folder_url(text)
    if not text.lower().startswith("s3:"):
        raise Invalid(f"{text!r} is not s3://BUCKET/PREFIX or file:///PATH, with an absolute path")
    url = re.sub(r"(?i)^s3:", "s3:", text).rstrip("/")
    if not re.fullmatch(r"s3://[a-z0-9][a-z0-9.-]{1,62}(/\w[\w.-]*)*", url, re.ASCII):
        raise Invalid(
            f"{text!r} is not s3://BUCKET/PREFIX, with a bucket's name in lower case "
            "and a prefix of letters, digits, '_', '-', '.' and '/'"
        )
    if len(url) > _MAX_BUCKET_URL:
        raise Invalid(
            f"the prefix is too long; the whole URL may have {_MAX_BUCKET_URL} characters"
        )
    return url


def _count(text: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 19 and int(text) > 0):
        raise Invalid(f"{text!r} is not a whole number of 1 or more")
    return int(text)


def _rate(text: str) -> int:
    return _count(str(parse_size(text.removesuffix("/s"))))


def _period(text: str) -> float:
    if not (seconds := parse_time(text)):
        raise Invalid(f"{text!r} is too short; it must be more than zero")
    return seconds


def _address(default_port: int) -> Callable[[str], tuple[str, int]]:
    def parse(text: str) -> tuple[str, int]:
        if not text:  # an unset variable must not open every address
            raise Invalid("the address is empty; write HOST:PORT, or :PORT for all addresses")
        # A bare number is a port, although the resolver would take it for an IPv4 address.
        return parse_host_port(f":{text}" if text.isdigit() else text, default_port)

    return parse


def _ipv4_host(text: str) -> str:
    if not re.fullmatch(r"[\w.-]+", text) or text.isdigit():
        raise Invalid(f"{text!r} is not an IPv4 address or a host name; the ports are fixed")
    return text


def _networks(text: str) -> tuple[IPv4Network, ...]:
    networks = []
    for item in text.replace(",", " ").split() or [text]:
        try:
            networks.append(IPv4Network(item))
        except ValueError:
            raise Invalid(
                f"{item!r} is not an IPv4 network; write it like 10.1.0.0/16 or 10.1.2.3"
            ) from None
    return tuple(networks)


def _port_range(text: str) -> range:
    if match := re.fullmatch(r"\s*([0-9]{1,5})\s*(?:-\s*([0-9]{1,5})\s*)?", text):
        low, high = int(match[1]), int(match[2] or match[1])
        if 0 < low <= high <= 65535:
            return range(low, high + 1)
    raise Invalid(f"{text!r} is not a range of ports; write it like 9600-9699")


def _or_off(parse: Callable[[str], T]) -> Callable[[str], T | None]:
    return lambda text: None if text.strip().lower() in _OFF else parse(text)


def _quotas(given: str | Iterable[tuple[str, str]]) -> Mapping[str, int | None]:
    """From the config file's table, or from text such as `alice=2T,bob=off`."""
    items = given.split(",") if isinstance(given, str) else ()
    pairs = [item.rpartition("=")[::2] for item in items if item.strip()]
    quotas = {}
    for name, size in pairs if isinstance(given, str) else given:
        if not (owner := name.strip().removesuffix("/")):
            raise Invalid(f"{size!r} has no owner; write it like alice=2T")
        if "*" in owner:
            raise Invalid(f"{owner!r} is not one owner; `quota` is for all who are not listed")
        if check_owner(owner) in quotas:
            raise Invalid(f"{owner} is listed twice; keep one")
        try:
            quotas[owner] = _or_off(parse_size)(size)
        except Invalid as error:
            raise Invalid(f"for {owner}, {error}") from None
    return quotas


def _log_level(text: str) -> str:
    if text.lower() not in _LOG_LEVELS:
        raise Invalid(f"{text!r} is not one of {', '.join(_LOG_LEVELS)}")
    return text.lower()


def _setting(parse: Callable[[str], Any], default: str | None, metavar: str, help: str) -> Any:
    metadata = {"parse": parse, "default": default, "metavar": metavar, "help": help}
    return field(default=None if default is None else parse(default), metadata=metadata)


def _switch(help: str) -> Any:
    return _setting(parse_switch, "false", "", help)


@frozen(kw_only=True)
class Settings:
    spool: str = _setting(parse_path, None, "DIR", "the folder that holds the checkpoints")
    no_create: bool = _switch("refuse a folder that is no spool yet, such as an empty mount point")
    listen: tuple[str, int] = _setting(
        _address(DEFAULT_PORT), f":{DEFAULT_PORT}", "HOST:PORT", "where clients connect"
    )
    metrics: tuple[str, int] | None = _setting(
        _or_off(_address(_METRICS_PORT)),
        f":{_METRICS_PORT}",
        "HOST:PORT|off",
        "where /metrics and /healthz are served",
    )
    log_level: str = _setting(_log_level, "info", "LEVEL", "the least that is logged")

    key_file: str | None = _setting(
        parse_path, None, "FILE", "the keyring that signs tokens, if not SPOOL/key"
    )
    no_auth: bool = _switch("need no token, and let every client act for every owner")
    munge: bool = _switch("let TCP clients in by a MUNGE credential, in place of a token")
    munge_socket: str | None = _setting(
        parse_path, None, "FILE", "munged's socket, if not the usual one"
    )
    tls_cert: str | None = _setting(
        parse_path, None, "FILE", "a PEM certificate chain; TCP clients must then use ckpts://"
    )
    tls_key: str | None = _setting(
        parse_path, None, "FILE", "its private key, if not in the same file"
    )

    keep: int = _setting(_count, "2", "N", "good checkpoints kept for each job")
    max_keep: int = _setting(
        _count, "10", "N", "the most that a job may ask to keep, if that is more than --keep"
    )
    quota: int | None = _setting(_or_off(parse_size), "off", "SIZE", "what each owner may store")
    quotas: Mapping[str, int | None] = _setting(
        _quotas, "", "OWNER=SIZE,...", "what these owners may store, in place of --quota"
    )
    min_free: int | None = _setting(
        parse_size, None, "SIZE", "space that stores leave free, if not 1% of the disk up to 1GiB"
    )
    expire_uploads: float = _setting(
        _period, "10m", "TIME", "how long a broken upload waits to be resumed"
    )
    expire_parts: float = _setting(
        _period, "1d", "TIME", "how long parts wait for the rest of their checkpoint"
    )
    expire_finished: float | None = _setting(
        _or_off(parse_age), "off", "TIME", "remove a job this long after it finished"
    )
    expire_idle: float | None = _setting(
        _or_off(parse_age), "off", "TIME", "remove any job that was not used for this long"
    )
    expire_tombstones: float = _setting(
        _period, "30d", "TIME", "how long a removed job still fences its old runs"
    )
    scrub_interval: float | None = _setting(
        _or_off(_period), "7d", "TIME", "the pause between two readings of all stored data"
    )
    scrub_rate: int = _setting(_rate, "32MiB", "SIZE", "what a scrub reads a second")

    remote: str | None = _setting(
        _remote,
        None,
        "URL",
        "keep the checkpoints in s3://BUCKET/PREFIX or file:///PATH, and cache them in the spool",
    )
    cache_size: int | None = _setting(
        parse_size, None, "SIZE", "the bound of that cache, if not half of the spool's disk"
    )
    collect_after: float = _setting(
        _period, "10m", "TIME", "how long data that no job names stays in the bucket"
    )

    max_stores: int = _setting(_count, "6", "N", "stores that run at full speed at once")
    max_restores: int = _setting(_count, "6", "N", "restores that run at full speed at once")
    max_connections: int = _setting(_count, "16384", "N", "open connections in all")
    max_connections_per_address: int = _setting(
        _count, "8192", "N", "open connections from one address or local user"
    )
    max_files: int = _setting(_count, "1000000", "N", "files, folders and links in one checkpoint")
    handshake_timeout: float = _setting(
        _period, "10s", "TIME", "how long a new connection has to identify itself"
    )
    idle_timeout: float = _setting(_period, "5m", "TIME", "how long a client may stay silent")
    drain_timeout: float = _setting(
        parse_time, "30s", "TIME", "how long transfers may go on after SIGTERM"
    )

    condor: str | None = _setting(
        _or_off(_ipv4_host), "off", "HOST", "serve Condor's legacy protocol there, on 5651-5653"
    )
    condor_allow: tuple[IPv4Network, ...] = _setting(
        _networks, "127.0.0.0/8", "NETWORKS", "the submit and execute machines that it answers"
    )
    condor_data_ports: range | None = _setting(
        _port_range, None, "LOW-HIGH", "its data ports, if not any that are free"
    )
    condor_max_transfers: int = _setting(_count, "50", "N", "its stores and restores at once")
    condor_max_stores: int = _setting(_count, "50", "N", "the stores among them")
    condor_grant_timeout: float = _setting(
        _period, "30s", "TIME", "how long a data port waits for its job"
    )

    @property
    def most_kept(self) -> int:
        return max(self.keep, self.max_keep)

    def check_keep(self, keep: int | None) -> None:
        if keep is not None and keep > self.most_kept:
            raise failure(
                "limit",
                f"this server lets a job keep at most {self.most_kept} checkpoints, not {keep}; "
                "ask for fewer and pin the ones that matter, or have its admin raise --max-keep",
            )
