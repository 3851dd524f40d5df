"""Letting a client in by its MUNGE credential."""

import os

from ...model.errors import CheckpointError, Denied, Unavailable
from ...protocol.tokens import binding
from ...service.threads import Lane
from ...system import munge
from ...system.users import user_name


class Munge:
    def __init__(self, socket: str | None) -> None:
        try:
            munge.library()
        except munge.MungeError as error:
            raise CheckpointError(f"--munge cannot work: {error}; install MUNGE") from None
        self._socket = socket
        # Its own, so that strangers and a slow munged hold up no other request.
        self._lane = Lane(4)

    async def exchange(
        self, credential: str, transcript: tuple[bytes, bytes, bytes]
    ) -> tuple[int, str]:
        """The client's uid, and the server's credential for that user alone."""
        try:
            return await self._lane.run(self._exchange, credential, transcript)
        except munge.MungeError as error:
            raise _refusal(error) from None

    async def seal(self, secret: str, uid: int) -> str:
        """MUNGE encrypts it, and opens it for that user alone."""
        try:
            return await self._lane.run(munge.encode, secret.encode(), uid, self._socket)
        except munge.MungeError as error:
            raise _refusal(error) from None

    def _exchange(self, credential: str, transcript: tuple[bytes, bytes, bytes]) -> tuple[int, str]:
        uid, payload = munge.decode(credential, self._socket)
        if payload != binding("client", *transcript):
            raise Denied("the MUNGE credential was not made for this connection")
        return uid, munge.encode(binding("server", *transcript), uid, self._socket)


def _refusal(error: munge.MungeError) -> CheckpointError:
    if error.passing:
        return Unavailable(f"the server cannot reach its munged ({error}); tell its admin")
    if error.for_another_user:
        return Denied(
            f"the MUNGE credential is for another account than {user_name(os.geteuid())}, "
            "which the server runs as; if you trust that one, name it in CKPT_SERVER_USER"
        )
    return Denied(f"MUNGE refuses the credential ({error}); check this host's munge.key and clock")
