"""The key file: the keys that sign tokens, and the tokens that are revoked.

Each line is `key ID SECRET`, `revoked TOKEN-ID` or `revoked-owner NAME TIME`. The last key signs,
and all of them verify.
"""

import fcntl
import math
import os
import re
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import pairwise
from urllib.parse import quote, unquote

import structlog
import trio
from attrs import evolve, field, frozen

from ...config.textfile import decode_text_file
from ...model.errors import CheckpointError, Denied, Invalid, local_failure
from ...protocol import tokens
from ...protocol.tokens import Claims, Token
from ...system.disk import durable
from ...system.stalls import Stopwatch
from .files import check_regular

log = structlog.get_logger()

_PATIENCE = 2.0
# Requests that come this close together share one look at the file, which takes a thread.
_FRESH_SECONDS = 0.03
_HEADING = "# The keys of a ckptserver. Whoever can read this file can make any token.\n"
_KEY_LINE = re.compile(r"key\s+([\w-]+)\s+([0-9a-f]{64})", re.ASCII | re.IGNORECASE)
_REVOKED_LINE = re.compile(r"revoked\s+([0-9a-f]{16})", re.IGNORECASE)
_OWNER_LINE = re.compile(r"revoked-owner\s+(\S+)\s+([0-9]{1,12}(?:\.[0-9]+)?)", re.IGNORECASE)


@frozen
class Keyring:
    keys: dict[str, bytes] = field(factory=dict, repr=False)
    revoked: frozenset[str] = frozenset()
    revoked_owners: dict[str, float] = field(factory=dict)
    """For each, the time up to which its tokens are revoked."""

    def with_new_key(self) -> "Keyring":
        return evolve(self, keys=self.keys | {os.urandom(4).hex(): os.urandom(32)})

    def without_key(self, key_id: str) -> "Keyring":
        if key_id not in self.keys:
            raise Invalid(f"there is no key {key_id}; `ckptserver key list` shows those there are")
        if len(self.keys) == 1:
            raise Invalid(f"{key_id} is the only key; run `ckptserver key rotate` first")
        return evolve(self, keys={id_: key for id_, key in self.keys.items() if id_ != key_id})

    def with_revoked(self, token_id: str) -> "Keyring":
        if not _REVOKED_LINE.fullmatch(f"revoked {token_id}"):
            raise Invalid(
                "give the token itself, or its id of 16 hexadecimal digits; "
                "for all of an owner's tokens, use --owner"
            )
        return evolve(self, revoked=self.revoked | {token_id.lower()})

    def with_revoked_owner(self, owner: str) -> "Keyring":
        return evolve(self, revoked_owners=self.revoked_owners | {owner: self._now(owner)})

    def _now(self, owner: str) -> float:
        """It is after the owner's revocation, even if that was on a host whose clock is ahead."""
        return round(max(time.time(), self.revoked_owners.get(owner, 0) + 0.001), 3)

    def issue(
        self,
        owner: str,
        job: str | None,
        admin: bool,
        expires: float | None,
        read_only: bool = False,
    ) -> Token:
        key_id, secret = next(reversed(self.keys.items()))
        claims = Claims(key_id, os.urandom(8).hex(), owner, job, admin, expires, self._now(owner))
        token = tokens.issue(claims, secret)
        return tokens.derive(token, claims._replace(read_only=True)) if read_only else token

    def token_for(self, encoded_claims: str) -> Token:
        """The token that these claims would have, if it is genuine."""
        links = tokens.lineage(encoded_claims)
        if (secret := self.keys.get(links[0][1].key_id)) is None:
            raise Denied("the token is of another server or a retired key; ask for a new one")
        for encoded, _ in links:
            secret = tokens.sign(encoded, secret).signature
        for (_, parent), (_, child) in pairwise(links):
            if not parent.covers(child):
                raise Denied("the token claims more than the one that it was made from")
            if not _REVOKED_LINE.fullmatch(f"revoked {child.token_id}"):
                raise Denied("the token has an id that could not be revoked")
        return Token(encoded_claims, secret)

    def check(self, lineage: list[Claims]) -> None:
        """Raises if the last of these has ended, as it has when any of its ancestors has."""
        if lineage[0].key_id not in self.keys:
            raise Denied("the token's key has been retired; ask for a new token")
        # Only an owner's first token counts, since its holder could give a later one any date.
        issued = {each.owner: each.issued or 0 for each in reversed(lineage)}
        if any(each.token_id.lower() in self.revoked for each in lineage) or any(
            moment <= self.revoked_owners.get(owner, -1) for owner, moment in issued.items()
        ):
            which = "the token, or one that it was made from," if lineage[1:] else "the token"
            raise Denied(f"{which} has been revoked; ask for a new one")
        if lineage[-1].end <= time.time():
            raise Denied("the token has expired; ask for a new one")

    def encode(self) -> bytes:
        lines = [f"key {key_id} {secret.hex()}\n" for key_id, secret in self.keys.items()]
        lines += [f"revoked {token_id}\n" for token_id in sorted(self.revoked)]
        lines += [
            f"revoked-owner {quote(owner, safe='@')} {moment:.3f}\n"
            for owner, moment in sorted(self.revoked_owners.items())
        ]
        return (_HEADING + "".join(lines)).encode()


def read_keyring(path: str) -> Keyring:
    try:
        check_regular(path)
        text = decode_text_file(durable.read_file(path), path)
    except OSError as error:
        raise local_failure("read the key file", path, error) from None
    keys, revoked, owners = {}, set(), dict[str, float]()
    for number, whole_line in enumerate(text.splitlines(), 1):
        line = whole_line.partition("#")[0].strip()
        if (match := _KEY_LINE.fullmatch(line)) and match[1] not in keys:
            keys[match[1]] = bytes.fromhex(match[2])
        elif match := _REVOKED_LINE.fullmatch(line):
            revoked.add(match[1].lower())
        elif match := _OWNER_LINE.fullmatch(line):
            owner = unquote(match[1])
            owners[owner] = max(owners.get(owner, 0), float(match[2]))
        elif line:
            raise Invalid(
                f"line {number} of {path} is neither `key ID SECRET` with an id of its own, "
                "`revoked TOKEN-ID` nor `revoked-owner NAME TIME`; mend or delete that line"
            )
    if not keys:
        raise Invalid(f"{path} holds no key; delete it to have a new one made")
    return Keyring(keys, frozenset(revoked), owners)


def edit_keyring(path: str, edit: Callable[[Keyring], Keyring]) -> Keyring:
    """Makes the file if need be. It keeps its owner, so root may edit the daemon's."""
    path = os.path.realpath(path)
    try:
        with durable.opened(os.path.dirname(path), durable.FOLDER_FLAGS) as folder:
            fcntl.flock(folder, fcntl.LOCK_EX)
            like = os.stat(path) if os.path.exists(path) else None
            keyring = edit(Keyring() if like is None else read_keyring(path))
            durable.replace_file(path, keyring.encode(), like)
    except OSError as error:
        raise local_failure("write the key file", path, error) from None
    if like is not None:
        time.sleep(_FRESH_SECONDS)  # so that every request after our return sees the change
    return keyring


class KeyFile:
    """The keyring as the file now has it, so that a revocation needs no signal."""

    def __init__(self, path: str) -> None:
        if not os.path.exists(path):
            edit_keyring(path, lambda ring: ring if ring.keys else ring.with_new_key())
        self.stopwatch = Stopwatch()
        self.fault: str | None = None
        self._lock = threading.Lock()
        self._path = path
        self._looked_at = -math.inf
        self._seen = self._version()
        self._keyring = read_keyring(path)

    def _version(self) -> tuple[int, ...]:
        try:
            status = os.stat(self._path)
        except OSError:
            return ()
        return status.st_ino, status.st_size, status.st_ctime_ns

    async def current(self) -> Keyring:
        """While the file does not answer, the keys that it had last."""
        is_fresh = time.monotonic() < self._looked_at + _FRESH_SECONDS
        if not is_fresh and not self.stopwatch.overdue(_PATIENCE):
            # RuntimeError is the lack of a thread.
            with trio.move_on_after(_PATIENCE), suppress(RuntimeError):
                began = time.monotonic()
                await trio.to_thread.run_sync(self.refresh, abandon_on_cancel=True)
                self._looked_at = began
        return self._keyring

    def refresh(self) -> None:
        """Blocking."""
        with self._lock, self.stopwatch.timing():
            if (version := self._version()) == self._seen:
                return
            try:
                self._keyring, self.fault = read_keyring(self._path), None
            except CheckpointError as error:
                if self.fault != str(error):
                    log.error("keys-not-reloaded", error=str(error))
                self.fault = str(error)
                if version and not isinstance(error, Invalid):
                    return  # the fault may pass, so read it again next time
            self._seen = version
