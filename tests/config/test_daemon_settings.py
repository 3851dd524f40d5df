"""The daemon's flags, variables and config file."""

import re

import attrs
import pytest

from ckptserver import Invalid
from ckptserver.cli.common import Parser
from ckptserver.cli.daemon.config import add_flags, load_settings
from ckptserver.config.address import parse_host_port
from ckptserver.config.settings import Settings
from ckptserver.config.units import format_size, format_time, parse_size, parse_time
from tests.support.commands import assert_fails, run_daemon_command, succeeded


@pytest.fixture
def load(tmp_path):
    def load(*flags, toml=None, **variables):
        if toml is not None:
            (tmp_path / "d.toml").write_bytes(toml if isinstance(toml, bytes) else toml.encode())
            flags = ("--config", str(tmp_path / "d.toml"), *flags)
        add_flags(parser := Parser())
        environ = {f"CKPTSERVER_{name}": value for name, value in variables.items()}
        return load_settings(parser.parse_args(flags), environ)

    return load


def test_the_defaults_are_the_promised_ones(load):
    settings = load()
    assert (settings.listen, settings.metrics, settings.keep) == (("", 5650), ("", 5655), 2)
    assert (settings.no_auth, settings.quota, settings.expire_idle) == (False, None, None)


def test_a_flag_beats_a_variable_which_beats_the_file(load):
    toml = "keep = 3\nmax-stores = 3\nmax_restores = 3\nno_auth = true"
    got = load("--keep", "5", toml=toml, KEEP="4", MAX_STORES="4", MAX_RESTORES="", NO_AUTH="no")
    assert (got.keep, got.max_stores, got.max_restores, got.no_auth) == (5, 4, 3, False)


@pytest.mark.parametrize(
    ("name", "text", "toml", "value"),
    [
        ("listen", "[::1]:7", '"[::1]:7"', ("::1", 7)),
        ("listen", "7", "7", ("", 7)),
        ("metrics", "off", "false", None),
        ("metrics", "node7", "'node7'", ("node7", 5655)),
        ("quota", "2G", "2_147_483_648", 2 << 30),
        ("idle_timeout", "1.5m", "90.0", 90),
        ("key_file", "/keys/k", "'/keys/k'", "/keys/k"),
    ],
)
def test_a_setting_means_the_same_in_each_form(load, name, text, toml, value):
    flag = "--" + name.replace("_", "-")
    for settings in (load(flag, text), load(**{name.upper(): text}), load(toml=f"{name}={toml}")):
        assert getattr(settings, name) == value


def test_a_path_in_the_file_is_relative_to_the_file(load, tmp_path):
    (tmp_path / "other.toml").write_text('spool = "here"')
    assert load(CONFIG=str(tmp_path / "other.toml")).spool == str(tmp_path / "here")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_the_file_may_come_from_any_editor(load, encoding, end):
    settings = load(toml=f'# für uns{end}spool = "/ü"{end}keep = 7'.encode(encoding))
    assert (settings.spool, settings.keep) == ("/ü", 7)


@pytest.mark.parametrize(
    ("toml", "cause"),
    [
        ("kep = 3", "'kep' in .* did you mean 'keep'"),
        ("keep = 0", "'keep' in .*d.toml: '0' is not a whole number"),
        ('listen = ""', "the address is empty"),
        ("keep =\xa03", "line 1.*no-break spaces"),
        ("keep = true", "'true' is not a whole number"),
        ("quota = 2G", "not valid TOML.*line 1"),
        ("[server]\nkeep = 3", "no sections"),
        ("max-stores = 1\nmax_stores = 2", "set twice"),
        ('no_auth = "perhaps"', "neither true nor false"),
        ('spool = ""', "not a path"),
        ("spool = false", "'spool' in .* must be a path in quotes"),
        ('spool = ["a", "b"]', "'spool' in .* must be a path in quotes"),
        ('expire_idle = "3M"', "not a time"),
        ("expire_idle = 30", "'expire_idle' in .* needs a unit"),
        ('tls_key = "k"', "needs --tls-cert"),
        (b"keep = 1\n# f\xfcr", "line 2 .* not UTF-8"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(load, toml, cause):
    with pytest.raises(Invalid, match=cause):
        load(toml=toml)


def test_the_command_names_where_a_bad_setting_came_from(tmp_path):
    spool = ("--spool", tmp_path / "spool")
    assert_fails(run_daemon_command(), 2, "--spool")
    assert_fails(run_daemon_command(*spool, "--keep", "two"), 2, "--keep", "'two'")
    assert_fails(run_daemon_command(*spool, env={"CKPTSERVER_QUOTA": "x"}), 2, "CKPTSERVER_QUOTA")
    assert_fails(run_daemon_command(*spool, "--config", tmp_path / "none"), 2, tmp_path / "none")
    assert not (tmp_path / "spool").exists()


def test_the_help_shows_every_setting():
    flags = set(re.findall(r"^  --([a-z-]+)", succeeded(run_daemon_command("--help")), re.M))
    assert flags >= {name.replace("_", "-") for name in attrs.fields_dict(Settings)}


def test_sizes_and_times_are_read_and_written_as_people_do():
    sizes = {"0": 0, "64MiB": 64 << 20, "2g": 2 << 30, "1.5 K": 1536, "2GB": 2 * 10**9, "7B": 7}
    assert {text: parse_size(text) for text in sizes} == sizes
    times = {"30s": 30, "5m": 300, "2d": 172800, "250ms": 0.25, "1.5H": 5400, "7": 7, 0.5: 0.5}
    assert {text: parse_time(text) for text in times} == times
    assert [*map(format_size, (1023, 1024, 2**20 - 1))] == ["1023 B", "1.0 KiB", "1.0 MiB"]
    assert [*map(format_time, (0.25, 59.6, 3725, 90000))] == ["0.2s", "1m", "1h 2m", "1d 1h"]


@pytest.mark.parametrize("text", ["", "-1", "1,5G", "1e3", "nan", "٣", "5 parsecs", "9" * 20])
@pytest.mark.parametrize("parse", [parse_size, parse_time])
def test_a_doubtful_quantity_is_refused(parse, text):
    with pytest.raises(Invalid):
        parse(text)


@pytest.mark.parametrize("text", ["a:", "a:65536", "a:b", "[::1", "[::1]7", "a b", "u@a", "a\n"])
def test_a_doubtful_address_is_refused(text):
    with pytest.raises(Invalid, match="not an address"):
        parse_host_port(text, 1)
