"""Where a client finds its server and its token. Nothing here connects."""

import pytest

from ckptserver import Denied, Invalid
from ckptserver.client.config import load_config, parse_servers
from ckptserver.protocol.tokens import Claims, issue


def token_of(owner):
    return issue(Claims("key", "id", owner), b"secret").reveal()


def load(server=None, token=None, token_file=None, ca_file=None, timeout=None):
    return load_config(server, token, token_file, ca_file, timeout)


@pytest.fixture
def site(tmp_path, monkeypatch):
    monkeypatch.setenv("CKPT_CONFIG", str(path := tmp_path / "client.toml"))
    return path


def test_the_defaults_are_the_promised_ones():
    assert load()[:4] == ([("localhost", 5650, False)], None, None, 300)


def test_each_form_of_server_is_read():
    assert parse_servers("a, b:7,ckpt://c/,CKPTS://[::1]:8,::1") == [
        ("a", 5650, False),
        ("b", 7, False),
        ("c", 5650, False),
        ("::1", 8, True),
        ("::1", 5650, False),
    ]


@pytest.mark.parametrize("text", ["", "a,", "5650", "a:0", "https://a", "ckpt://a/b", "a b"])
def test_a_doubtful_server_is_refused(text):
    with pytest.raises(Invalid):
        load(text)


def test_an_argument_beats_a_variable_which_beats_the_file(site, monkeypatch):
    site.write_text('server = ["a", "b"]\ntimeout = 1\nca-file = "ca.pem"')
    assert [each.host for each in load().endpoints] == ["a", "b"]
    assert (load().timeout, load().ca_file) == (1, str(site.with_name("ca.pem")))
    monkeypatch.setenv("CKPT_SERVER", "variable")
    monkeypatch.setenv("CKPT_TIMEOUT", "2s")
    assert (load().endpoints[0].host, load().timeout) == ("variable", 2)
    assert (load("argument").endpoints[0].host, load(timeout=0).timeout) == ("argument", 0)


def test_the_most_particular_token_wins(site, tmp_path, monkeypatch):
    def file_of(owner, path=None):
        (path := path or tmp_path / owner).write_text(token_of(owner))
        return str(path)

    monkeypatch.setenv("HOME", str(tmp_path))
    (usual := tmp_path / ".config/ckptserver").mkdir(parents=True)
    site.write_text('token_file = "site"')
    file_of("site")
    assert load().token.reveal() == token_of("site")
    file_of("home", usual / "token")
    assert load().token.reveal() == token_of("home")
    monkeypatch.setenv("CKPT_TOKEN_FILE", file_of("named"))
    assert load().token.reveal() == token_of("named")
    monkeypatch.setenv("CKPT_TOKEN", token_of("variable"))
    assert load().token.reveal() == token_of("variable")
    assert load(token_file=file_of("file")).token.reveal() == token_of("file")
    assert load(token=token_of("given")).token.reveal() == token_of("given")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("layout", ["{}", " {} \r\n\r\n", "# für alice\n\t{}  # until May\n"])
def test_a_token_file_may_come_from_any_editor(tmp_path, encoding, layout):
    (tmp_path / "token").write_bytes(layout.format(token_of("alice")).encode(encoding))
    assert load(token_file=tmp_path / "token").token.reveal() == token_of("alice")


@pytest.mark.parametrize(
    "text",
    [None, "", token_of("alice")[:-1], token_of("alice") + "\n" + token_of("bob")],
    ids=["missing", "empty", "cut", "two"],
)
def test_a_bad_token_file_is_named_and_never_shown(tmp_path, text):
    if text is not None:
        (tmp_path / "token").write_text(text)
    with pytest.raises(Denied, match=str(tmp_path / "token")) as caught:
        load(token_file=tmp_path / "token")
    assert token_of("alice")[-40:-1] not in str(caught.value)


def test_a_token_in_place_of_its_file_is_not_shown(monkeypatch):
    monkeypatch.setenv("CKPT_TOKEN_FILE", token_of("alice"))
    with pytest.raises(Denied, match="CKPT_TOKEN") as caught:
        load()
    assert token_of("alice")[-40:] not in str(caught.value)


def test_a_bad_setting_is_named_with_its_source(site, monkeypatch):
    cases = {
        'sever = "a"': "'sever' in .*client.toml is not a setting",
        'timeout = "soon"': "'timeout' in .*client.toml: 'soon'",
        "server = node7": "client.toml is not valid TOML",
        "token_file = false": "must be a path",
    }
    with pytest.raises(Invalid, match=r"cannot read .*client\.toml"):
        load()
    for text, cause in cases.items():
        site.write_text(text)
        with pytest.raises(Invalid, match=cause):
            load()
    site.write_text("")
    monkeypatch.setenv("CKPT_TIMEOUT", "soon")
    with pytest.raises(Invalid, match="CKPT_TIMEOUT: 'soon'"):
        load()


@pytest.fixture
def own(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (folder := tmp_path / ".config/ckptserver").mkdir(parents=True)
    return folder


def test_a_users_file_lies_over_the_sites_and_under_a_named_one(own, site, tmp_path, monkeypatch):
    site.write_text('server = "site"\nserver_user = "keeper"')
    (own / "client.toml").write_text('server = "home"\ntimeout = 00:02:00')
    assert (load().endpoints[0].host, load().timeout) == ("site", 120)
    monkeypatch.delenv("CKPT_CONFIG")
    monkeypatch.setattr("ckptserver.client.config.SITE_CONFIG", str(site))
    assert (load().endpoints[0].host, load().server_user) == ("home", "keeper")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "xdg"))
    (xdg := tmp_path / "xdg/ckptserver").mkdir(parents=True)
    (xdg / "client.toml").write_text('server = "xdg"')
    (xdg / "token").write_text(token_of("xdg"))
    assert (load().endpoints[0].host, load().timeout, load().ignored) == ("xdg", 120, ())
    assert load().token.reveal() == token_of("xdg")
    (own / "token").write_text(token_of("home"))
    assert load().token.reveal() == token_of("home")
    assert f"{xdg}/token is ignored" in load().ignored[0]


def test_a_token_file_that_a_user_names_must_exist(own):
    (own / "client.toml").write_text('token_file = "tokn"')
    with pytest.raises(Denied, match=f"{own}/tokn"):
        load()


def test_what_only_looks_like_a_setting_is_warned_of_once(own, server, monkeypatch):
    for name in ("CKPT_SERVERS", "CKPTSERVER_TOKEN", "CKPT_DIR", "CKPT_SAVED", "CKPT_SERVER_DIR"):
        monkeypatch.setenv(name, "secret")
    (own / "config.toml").touch()
    (own / "token").symlink_to("gone")
    client = server.client(on_warning=(warnings := []).append)
    client.status(), client.status()
    assert warnings == [
        "the variable CKPT_SERVERS is ignored; did you mean CKPT_SERVER?",
        "the variable CKPTSERVER_TOKEN is ignored; did you mean CKPT_TOKEN?",
        f"the file {own}/config.toml is ignored; name it client.toml",
        f"the file {own}/token is ignored; it is a broken link",
    ]
