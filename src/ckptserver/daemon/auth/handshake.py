"""Greeting a client, and finding out who it is."""

import os

from attrs import define, field, frozen

from ..._version import __version__
from ...config.settings import Settings
from ...model import limits
from ...model.errors import Denied, failure, reason
from ...model.fields import Fields, dump, optional, required, text_map
from ...model.names import check_owner, check_pairs
from ...protocol import frames, tokens
from ...protocol.frames import FEATURES, PLATFORM_KEYS, expect
from ...protocol.tokens import Claims
from ...service.access import Caller, Identity
from ...service.threads import Lane
from ...system.accounts import account_name
from ...system.users import is_somebody
from ..channel import Channel
from .keyring import KeyFile, Keyring
from .munge import Munge
from .tls import Tls

_TLS_RECORD = b"\x16"
NOBODY = Identity("")


@frozen
class Peer:
    address: str
    uid: int | None = None
    """Known on the local socket only."""


@define
class Greeter:
    settings: Settings
    store_id: str
    keys: KeyFile
    tls: Tls | None
    addresses: list[str]
    """Those that the TCP port listens on."""
    lane: Lane = field(init=False, factory=lambda: Lane(16))
    munge: Munge | None = field(init=False, default=None)

    def __attrs_post_init__(self) -> None:
        if self.settings.munge and not self.settings.no_auth:
            self.munge = Munge(self.settings.munge_socket)

    async def greet(self, channel: Channel, peer: Peer, caller: Caller) -> "Handshake":
        """Read the client's greeting. The caller sends ours, and passes on the `auth`."""
        tls = self.tls if peer.uid is None else None
        if (await channel.first_byte() == _TLS_RECORD) != (tls is not None):
            wanted = "has no TLS; name it as ckpt" if tls is None else "needs TLS; name it as ckpts"
            raise failure("unsupported", f"this server {wanted}://HOST")
        if tls is not None:
            await channel.start_tls(tls.context)
        await channel.magic()
        header = await channel.header()
        client_hello = await channel.payload(header.length)
        hello = expect(frames.parse_message(header, client_hello), "hello")
        if frames.VERSION not in required(hello, "versions", list):
            raise failure("unsupported", f"this server speaks only protocol {frames.VERSION}")
        platform = check_pairs("platform", text_map(hello, "platform"), limits.MAX_PLATFORM_BYTES)
        caller.platform = {key: platform[key] for key in PLATFORM_KEYS if key in platform}
        server_hello = dump(self._hello(peer))
        return Handshake(self, peer, (client_hello, server_hello, tls.certificate if tls else b""))

    def _hello(self, peer: Peer) -> Fields:
        features = [*FEATURES]
        features += ["munge"] if self.munge and peer.uid is None else []
        features += [frames.SPREAD_PARTS] if self.settings.remote is not None else []
        hello = {
            "type": "hello",
            "version": frames.VERSION,
            "server": __version__,
            "store": self.store_id,
            "shared": self.settings.remote is not None,
            "features": features,
            "idle_timeout": self.settings.idle_timeout,
            "nonce": os.urandom(16).hex(),
        }
        return hello if peer.uid is None else hello | {"addresses": self.addresses}


@define
class Handshake:
    greeter: Greeter
    peer: Peer
    transcript: tuple[bytes, bytes, bytes]
    claims: Claims | None = None

    @property
    def hello_frame(self) -> bytes:
        return frames.data_frame(self.transcript[1], frames.MESSAGE)

    async def accept(self, auth: Fields) -> tuple[Identity, Fields]:
        """The client's identity and the `welcome` for it. Raises Denied."""
        welcome: Fields = {"type": "welcome"}
        if (claims := optional(auth, "claims", str)) is not None:
            proof, keyring = required(auth, "proof", str), await self.greeter.keys.current()
            identity, welcome["proof"] = self._by_token(keyring, claims, proof)
        elif self.peer.uid is not None:
            identity = await self.greeter.lane.run(_by_uid, self.peer.uid)
        elif self.greeter.munge and (credential := optional(auth, "munge", str)):
            uid, welcome["munge"] = await self.greeter.munge.exchange(credential, self.transcript)
            identity = await self.greeter.lane.run(_by_uid, uid)
        elif self.greeter.settings.no_auth:
            identity = Identity(check_owner(optional(auth, "user", str) or "nobody"))
        else:
            raise Denied(
                "this server needs a token; set CKPT_TOKEN or CKPT_TOKEN_FILE to one "
                "that its admin makes with `ckptserver token`"
            )
        if self.greeter.settings.no_auth:
            identity = Identity(identity.owner, admin=True)
        return identity, welcome | {"owner": identity.owner, "admin": identity.admin}

    def _by_token(self, keyring: Keyring, encoded_claims: str, proof: str) -> tuple[Identity, str]:
        token = keyring.token_for(encoded_claims)
        if not tokens.proofs_match(proof, tokens.proof(token, "client", *self.transcript)):
            raise Denied("the token is not valid; copy it again, or ask for a new one")
        self.claims = claims = tokens.parse_claims(encoded_claims)
        keyring.check(claims)
        identity = Identity(claims.owner, claims.admin, claims.job)
        return identity, tokens.proof(token, "server", *self.transcript)

    async def check_still_valid(self) -> None:
        if self.claims is not None:
            (await self.greeter.keys.current()).check(self.claims)


def _by_uid(uid: int) -> Identity:
    if not is_somebody(uid):
        raise Denied(f"user {uid} stands for any unmapped user, so it owns nothing; use a token")
    try:
        name = account_name(uid)
    except OSError as error:
        raise failure("busy", f"the server cannot look up user {uid} ({reason(error)})") from error
    return Identity(check_owner(name), admin=uid in (0, os.geteuid()))
