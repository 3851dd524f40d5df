"""Local users, and who is at the other end of a Unix socket."""

import pwd
import socket
import struct

_USUAL_OVERFLOW_UID = 65534


def peer_uid(sock: socket.socket) -> int:
    _, uid, _ = struct.unpack("iII", sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return int(uid)


def is_somebody(uid: int) -> bool:
    """The kernel shows every user that our namespace does not map as the overflow uid."""
    try:
        with open("/proc/sys/kernel/overflowuid", "rb") as file:
            return uid != int(file.read())
    except (OSError, ValueError):
        return uid != _USUAL_OVERFLOW_UID


def user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)
