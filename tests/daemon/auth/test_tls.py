"""ckpts://: certificates are checked and reloaded, and proofs are bound to them."""

import datetime
import select
import signal
import socket
import ssl
import threading
from contextlib import suppress

import pytest
import trustme

from ckptserver import CheckpointError, Client, Denied, Invalid, Unavailable
from tests.support.servers import eventually
from tests.support.spools import get, put
from tests.support.trees import MIB, noise
from tests.support.wire import Peer


class Authority:
    def __init__(self, folder):
        folder.mkdir()
        self.ca = trustme.CA()
        self.file, self.cert, self.key = (folder / name for name in ("ca", "cert", "key"))
        self.ca.cert_pem.write_to_path(self.file)

    def issue(self, name="127.0.0.1", **options):
        """Gives the daemon's flags."""
        issued = self.ca.issue_cert(name, **options)
        self.cert.write_bytes(b"".join(pem.bytes() for pem in issued.cert_chain_pems))
        issued.private_key_pem.write_to_path(self.key)
        return "--tls-cert", self.cert, "--tls-key", self.key


@pytest.fixture
def authority(tmp_path):
    return Authority(tmp_path / "authority")


@pytest.fixture
def secure(stack, authority):
    def connect(server, address=None, **options):
        options = {"token": server.token(), "ca_file": authority.file, "timeout": 20} | options
        return stack.enter_context(Client(f"ckpts://{address or server.address}", **options))

    return connect


def test_a_checkpoint_travels_over_tls_with_an_intermediate_certificate(serve, authority, secure):
    authority.ca = authority.ca.create_child_ca()
    server = serve(*authority.issue())
    put(secure(server), content=(data := noise(3 * MIB + 1)))
    env = {"CKPT_SERVER": f"ckpts://{server.address}", "CKPT_CA_FILE": str(authority.file)}
    assert server.ckpt("cat", "sim", env=env, text=False).stdout == data


def test_notices_go_out_while_a_thread_receives(serve, authority, secure, monkeypatch):
    monkeypatch.setattr("ckptserver.daemon.native.connections._NOTICE_SECONDS", 0.001)
    server = serve(*authority.issue())
    put(client := secure(server, timeout=0), content=(data := noise(24 * MIB + 1)))
    assert get(client) == data


@pytest.mark.parametrize(
    ("certificate", "client", "cause"),
    [
        ({"name": "elsewhere.example"}, {}, "mismatch"),
        ({"not_after": datetime.datetime(2001, 1, 1)}, {}, "expired"),
        ({}, {"ca_file": None}, "issuer"),
    ],
)
def test_a_wrong_certificate_is_refused(serve, authority, secure, certificate, client, cause):
    server = serve(*authority.issue(**certificate))
    with pytest.raises(CheckpointError, match=f"is not trusted .*{cause}"):
        secure(server, **client).status()


def test_plain_against_tls_and_the_reverse_say_what_to_change(serve, authority, secure):
    with pytest.raises(CheckpointError, match="needs TLS; name it as ckpts://"):
        serve(*authority.issue()).client().status()
    with pytest.raises(CheckpointError, match="does not offer TLS; name it as ckpt://"):
        secure(serve()).status()


def test_a_tls_client_learns_which_limit_turned_it_away(serve, authority, secure):
    server = serve(*authority.issue(), "--max-connections-per-address", 1)
    with Peer(server), pytest.raises(Unavailable, match="--max-connections-per-address"):
        secure(server, timeout=0).status()


def test_a_peer_that_stalls_in_the_tls_handshake_is_cut_off(serve, authority):
    server = serve(*authority.issue(), "--handshake-timeout", "100ms")
    with Peer(server) as peer:
        peer.socket.sendall(b"\x16\x03")
        assert peer.socket.recv(100) == b""


def test_a_certificate_that_cannot_be_used_stops_the_start(serve, authority, tmp_path):
    other = Authority(tmp_path / "other")
    other.issue()
    authority.issue()
    for cert, key in ((authority.cert, other.key), (tmp_path / "none", authority.key)):
        with pytest.raises(Invalid, match="cannot load the certificate"):
            serve("--tls-cert", cert, "--tls-key", key)
    with pytest.raises(Invalid, match="--tls-cert"):
        serve("--tls-key", authority.key)


def test_sighup_takes_a_new_certificate_and_never_a_bad_one(spawn, authority, secure, tmp_path):
    server, successor = spawn(*authority.issue()), Authority(tmp_path / "successor")
    put(connected := secure(server))
    authority.cert.write_text("half written")
    server.process.send_signal(signal.SIGHUP)
    eventually(lambda: server.events("certificate-not-reloaded"))
    assert get(secure(server)) == b"state"
    authority.ca = successor.ca
    authority.issue()
    server.process.send_signal(signal.SIGHUP)
    eventually(lambda: server.events("reloaded"))
    assert get(secure(server, ca_file=successor.file)) == get(connected) == b"state"
    with pytest.raises(CheckpointError, match="not trusted"):
        get(secure(server))


def relay_once(listener, facing_client, facing_server, server):
    with (
        suppress(OSError),
        facing_client.wrap_socket(listener.accept()[0], server_side=True) as near,
        socket.create_connection(("127.0.0.1", server.port)) as plain,
        facing_server.wrap_socket(plain, server_hostname="127.0.0.1") as far,
    ):
        while True:
            for source in select.select([near, far], [], [])[0]:
                if not (data := source.recv(1 << 16)):
                    return
                (far if source is near else near).sendall(data)


@pytest.mark.parametrize("same_certificate", [True, False])
def test_a_relay_passes_only_with_the_servers_own_certificate(
    serve, authority, secure, same_certificate
):
    server = serve(*authority.issue())
    if not same_certificate:
        authority.issue()
    facing_client = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    facing_client.load_cert_chain(authority.cert, authority.key)
    contexts = facing_client, ssl.create_default_context(cafile=authority.file)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        relay = threading.Thread(target=relay_once, args=(listener, *contexts, server), daemon=True)
        relay.start()
        with secure(server, f"127.0.0.1:{listener.getsockname()[1]}") as client:
            if same_certificate:
                assert client.status()["owner"] == "alice"
            else:
                with pytest.raises(Denied, match="not valid"):
                    client.status()
        relay.join()
