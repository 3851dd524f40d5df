"""Settings from flags, CKPTSERVER_* variables and a TOML file, in that order of strength."""

import argparse
import difflib
import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from typing import Any

import attrs

from ...config.settings import Settings, parse_path, parse_switch
from ...config.textfile import flat_settings, pairs_of, parse_toml
from ...model.errors import Invalid, reason
from ...system.disk import durable
from ..common import Parser

_FIELDS = attrs.fields_dict(Settings)
_PATHS = [name for name, each in _FIELDS.items() if each.metadata["parse"] is parse_path]
# What each setting has no effect without.
_NEEDS = {"cache_size": "remote", "collect_after": "remote", "munge_socket": "munge"} | {
    name: "condor" for name in _FIELDS if name.startswith("condor_")
}
_USUAL_FILE = "/etc/ckptserver/server.toml"


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def add_flags(parser: argparse.ArgumentParser, names: Collection[str] = _FIELDS.keys()) -> None:
    parser.add_argument("--config", metavar="FILE", help="a TOML file of settings")
    for name in names:
        about = _FIELDS[name].metadata
        text = about["help"].replace("%", "%%")
        if about["parse"] is parse_switch:
            parser.add_argument(_flag(name), action="store_const", const="true", help=text)
        else:
            default = f" (default {about['default']})" if about["default"] else ""
            parser.add_argument(_flag(name), metavar=about["metavar"], help=text + default)


def _config_file(flags: argparse.Namespace, environ: Mapping[str, str]) -> str | None:
    return flags.config or environ.get("CKPTSERVER_CONFIG")


def rereading(flags: argparse.Namespace) -> Callable[[], Settings] | None:
    """A pipe would be empty the second time, and so lift every quota."""
    config = _config_file(flags, os.environ)
    return partial(load_settings, flags) if config and os.path.isfile(config) else None


def load_settings(flags: argparse.Namespace, environ: Mapping[str, str] = os.environ) -> Settings:
    config = _config_file(flags, environ)
    # Each setting's text, and where it came from.
    given = _from_file(config) if config else {}
    for name in _FIELDS:
        variable = f"CKPTSERVER_{name.upper()}"
        if environ.get(variable):
            given[name] = environ[variable], variable
        if (text := getattr(flags, name, None)) is not None:
            given[name] = text, _flag(name)
    values = {}
    for name, (text, source) in given.items():
        try:
            values[name] = _FIELDS[name].metadata["parse"](text)
        except Invalid as error:
            raise Invalid(f"{source}: {error}") from None
    if "tls_key" in values and "tls_cert" not in values:
        raise Invalid("--tls-key needs --tls-cert as well")
    return Settings(**values)


def unknown_variables() -> Iterator[str]:
    names = [name.upper() for name in (*_FIELDS, "config")]
    for variable in os.environ:
        name = variable.removeprefix("CKPTSERVER_")
        # Kubernetes sets these for each service whose name begins with "ckptserver".
        injected = re.search(r"(^|_)(SERVICE_(HOST|PORT)|PORT(_[0-9]|$))", name)
        if name != variable and name not in names and not injected:
            near = difflib.get_close_matches(name.upper(), names, 1)
            hint = f"; did you mean CKPTSERVER_{near[0]}?" if near else ""
            yield f"the variable {variable} is ignored{hint}"


def futile_settings(settings: Settings) -> Iterator[str]:
    for name, needed in _NEEDS.items():
        if getattr(settings, name) != _FIELDS[name].default and not getattr(settings, needed):
            yield f"{_flag(name)} is ignored without {_flag(needed)}"
    if settings.munge and settings.no_auth:
        yield "--munge is ignored with --no-auth"


def _owners(table: dict[str, Any], path: str) -> list[tuple[str, str]]:
    owners = [*pairs_of(table)]
    # Whatever is added at the end of the file falls into the table.
    for name, _ in owners:
        if name.replace("-", "_") in _FIELDS.keys() - {"condor"}:  # which is an owner too
            raise Invalid(
                f"'{name}' in {path} is a setting, but stands in the table [quotas]; move it "
                f'above that line, or write "{name}/" if it is an owner'
            )
    return owners


def _from_file(path: str) -> dict[str, tuple[Any, str]]:
    try:
        table = parse_toml(durable.read_file(path), path)
    except OSError as error:
        raise Invalid(f"cannot read the config file {path}: {reason(error)}") from None
    given: dict[str, tuple[Any, str]] = {}
    if isinstance(table.get("quotas"), dict):
        given["quotas"] = _owners(table.pop("quotas"), path), f"[quotas] in {path}"
    for name, text in flat_settings(table, path, _PATHS, " but [quotas]").items():
        if name not in _FIELDS:
            near = difflib.get_close_matches(name.lower(), _FIELDS, 1)
            hint = f"did you mean '{near[0]}'?" if near else "`ckptserver --help` lists them"
            raise Invalid(f"'{name}' in {path} is not a setting; {hint}")
        if name in _PATHS and text:
            text = os.path.join(os.path.dirname(path), os.path.expanduser(text))
        given[name] = text, f"'{name}' in {path}"
    return given


def subcommand(name: str, settings: Collection[str], description: str, *examples: str) -> Parser:
    epilog = "examples:\n" + "\n".join(f"  {example}" for example in examples)
    parser = Parser(prog=f"ckptserver {name}", description=description, epilog=epilog)
    add_flags(parser, settings)
    return parser


def spool_of(settings: Settings) -> str:
    if not settings.spool:
        usual = f", or --config {_USUAL_FILE}" if os.path.exists(_USUAL_FILE) else ""
        raise Invalid(f"no spool is named; give --spool DIR{usual}")
    return settings.spool


def check_own(path: str) -> None:
    """For a command that writes to the spool."""
    if os.path.exists(path) and os.stat(path).st_uid != os.geteuid():
        raise Invalid("run this as the spool's owner, or the daemon could not read the result")
