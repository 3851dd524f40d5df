"""The daemon's flags, variables and config file."""

import re
from datetime import timedelta

import attrs
import pytest

from ckptserver import Invalid
from ckptserver.cli.common import Parser
from ckptserver.cli.daemon.config import add_flags, load_settings
from ckptserver.config.address import parse_host_port
from ckptserver.config.settings import Settings
from ckptserver.config.units import format_size, format_time, parse_age, parse_size, parse_time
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


@pytest.mark.lengthy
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


@pytest.mark.parametrize(
    ("seconds", "forms"),
    [
        (0, ["0:00", "00:00:00"]),
        (120, ["00:02:00", "0:2:0", "0-00:02", "2 minutes", "2 Min", "120 secs", "0h2m0s"]),
        (5400, ["1h30m", "1h 30m", "1H30M", "1 hour, 30 mins", "1 hr and 30 min", "00:90:00"]),
        (129600, ["1-12:00:00", "1-12", "1+12:00:00", "1:12:00:00", "36:00:00", "1d12h"]),
        (129600, [timedelta(days=1.5), "1.5 days", " 1d\xa012h "]),
        (90 * 86400, ["90 days", "90-00", "12 weeks 6 days"]),
        (365 * 86400, ["1y", "1 year"]),
    ],
)
def test_times_are_read_as_people_and_schedulers_write_them(seconds, forms):
    assert {form: parse_time(form) for form in forms} == dict.fromkeys(forms, seconds)


def test_a_time_with_two_readings_is_refused_with_both():
    with pytest.raises(Invalid, match="ambiguous; write 2m30s or 2h30m"):
        parse_time("2:30")
    for text in ("3M", "1d 3M", "3 months", "1mo"):
        with pytest.raises(Invalid, match="for months 90d"):
            parse_time(text)
    for text in ("1h30", "30m 1h", "1h 1h", "1:2:3:4:5", "h", "1 2h"):
        with pytest.raises(Invalid, match="not a time"):
            parse_time(text)
    assert parse_age("30-00:00:00") == 30 * 86400
    with pytest.raises(Invalid, match="needs a unit"):
        parse_age("30")


def test_sizes_may_be_spelt_out():
    sizes = {"2 gigabytes": 2 * 10**9, "1 Mebibyte": 2**20, "9 bytes": 9, ".5G": 2**29}
    sizes |= {"1,000,000": 10**6, "3 GBytes": 3 * 10**9, "4.1GB": 41 * 10**8, "1000.0": 1000}
    assert {text: parse_size(text) for text in sizes} == sizes
    with pytest.raises(Invalid, match="ambiguous"):
        parse_size("1,500G")
    with pytest.raises(Invalid, match="not a size"):
        parse_size("1.5")


def test_what_a_daemon_ignores_is_in_its_log(spawn):
    env = {"CKPTSERVER_QOUTA": "1G", "CKPTSERVER_PORT_5650_TCP": "tcp://10.0.0.1:5650"}
    server = spawn("--cache-size", "1G", "--quota", "unlimited", "--scrub-rate", "1M/s", env=env)
    assert [each["detail"] for each in server.events("setting-ignored")] == [
        "the variable CKPTSERVER_QOUTA is ignored; did you mean CKPTSERVER_QUOTA?",
        "--cache-size is ignored without --remote",
    ]


@pytest.mark.lengthy
def test_an_action_in_place_of_a_tokens_owner_is_pointed_out(server):
    listed = run_daemon_command("token", "list", "--spool", server.spool)
    assert "for an owner called 'list'" in listed.stderr
    assert server.client(token=succeeded(listed)).status()["owner"] == "list"
    refused = run_daemon_command("token", "revoke", secret := server.token())
    assert_fails(refused, 2, "takes no action")
    assert secret not in refused.stderr
    assert_fails(run_daemon_command("--spool", "s", "token", "alice"), 2, "subcommand comes first")


@pytest.mark.parametrize("text", ["", "-1", "1,5G", "1e3", "nan", "٣", "5 parsecs", "9" * 20])
@pytest.mark.parametrize("parse", [parse_size, parse_time])
def test_a_doubtful_quantity_is_refused(parse, text):
    with pytest.raises(Invalid):
        parse(text)


@pytest.mark.parametrize("text", ["a:", "a:65536", "a:b", "[::1", "[::1]7", "a b", "u@a", "a\n"])
def test_a_doubtful_address_is_refused(text):
    with pytest.raises(Invalid, match="not an address"):
        parse_host_port(text, 1)
