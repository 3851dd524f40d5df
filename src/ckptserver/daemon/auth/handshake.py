"""Greeting a client, and finding out who it is."""

import os

import structlog
from attrs import define, evolve, field, frozen

from ..._version import __version__
from ...config.settings import Settings
from ...model import limits
from ...model.errors import Denied, failure, reason
from ...model.fields import Fields, dump, optional, required, text_map, texts
from ...model.names import check_owner, check_pairs
from ...protocol import frames, tokens
from ...protocol.frames import FEATURES, PLATFORM_KEYS, expect
from ...protocol.tokens import Claims, Token
from ...service.access import Caller, Identity
from ...service.threads import Lane
from ...system.accounts import account_name
from ...system.users import is_somebody
from ..channel import Channel
from .keyring import KeyFile, Keyring
from .munge import Munge
from .tls import Tls

log = structlog.get_logger()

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
        transcript = client_hello, server_hello, tls.certificate if tls else b""
        return Handshake(self, peer, transcript, texts(hello, "features"))

    def _hello(self, peer: Peer) -> Fields:
        features = [*FEATURES, "tokens", "transfers"]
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
    client_features: tuple[str, ...]
    _lineage: list[Claims] = field(init=False, factory=list)
    _munge_uid: int | None = field(init=False, default=None)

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
            identity, self._munge_uid = await self.greeter.lane.run(_by_uid, uid), uid
        elif self.greeter.settings.no_auth:
            identity = Identity(check_owner(optional(auth, "user", str) or "nobody"))
        else:
            raise Denied(
                "this server needs a token; set CKPT_TOKEN or CKPT_TOKEN_FILE to one "
                "from `ckpt token` on the server's host, or from its admin's `ckptserver token`"
            )
        if self.greeter.settings.no_auth and not identity.read_only:
            identity = evolve(identity, admin=True, job=None)
        return identity, welcome | {"owner": identity.owner, "admin": identity.admin}

    def _by_token(self, keyring: Keyring, encoded_claims: str, proof: str) -> tuple[Identity, str]:
        token, self._lineage = self._verify(keyring, encoded_claims, proof, "client")
        return _identity(self._lineage[-1]), tokens.proof(token, "server", *self.transcript)

    def _verify(
        self, keyring: Keyring, encoded_claims: str, proof: str, role: str
    ) -> tuple[Token, list[Claims]]:
        token = keyring.token_for(encoded_claims)
        if not tokens.proofs_match(proof, tokens.proof(token, role, *self.transcript)):
            raise Denied("the token is not valid; copy it again, or ask for a new one")
        keyring.check(lineage := [claims for _, claims in tokens.lineage(encoded_claims)])
        return token, lineage

    async def check_still_valid(self) -> None:
        if self._lineage:
            (await self.greeter.keys.current()).check(self._lineage)

    async def also(self, credential: Fields) -> Identity:
        """Whom a second token stands for, which a request shows beside the connection's own."""
        claims, proof = (required(credential, name, str) for name in ("claims", "proof"))
        if len(claims) > limits.MAX_GREETING_BYTES:
            raise Denied("the token is too long to be one; copy it again")
        _, lineage = self._verify(await self.greeter.keys.current(), claims, proof, "source")
        return _identity(lineage[-1])

    async def issue_token(self, identity: Identity) -> Fields:
        """A token for a user whom the system vouches for, in a form that only that user gets."""
        if self._lineage:  # the new one would outlive it
            raise Denied("the server makes no token for a token's holder, who can derive one")
        if self.greeter.settings.no_auth:
            raise Denied("a server with --no-auth identifies nobody, so it makes no tokens")
        token = (await self.greeter.keys.current()).issue(
            identity.owner, None, identity.admin, None
        )
        if self.peer.uid is not None:
            answer = {"token": token.reveal()}
        else:
            assert self.greeter.munge is not None
            assert self._munge_uid is not None
            answer = {"munge": await self.greeter.munge.seal(token.reveal(), self._munge_uid)}
        facts = {"token_id": tokens.parse_claims(token.claims).token_id, "admin": identity.admin}
        log.info("token", user=identity.owner, peer=self.peer.address, **facts)
        return answer


def _identity(claims: Claims) -> Identity:
    # A derived token's holder has written these, and an admin's may name anyone.
    check_owner(claims.owner)
    return Identity(claims.owner, claims.admin, claims.job, claims.read_only, claims.token_id)


def _by_uid(uid: int) -> Identity:
    if not is_somebody(uid):
        raise Denied(f"user {uid} stands for any unmapped user, so it owns nothing; use a token")
    try:
        name = account_name(uid)
    except OSError as error:
        raise failure("busy", f"the server cannot look up user {uid} ({reason(error)})") from error
    return Identity(check_owner(name), admin=uid in (0, os.geteuid()))
