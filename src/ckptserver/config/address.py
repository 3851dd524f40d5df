"""`HOST:PORT`, as both commands take it."""

from ..model.errors import Invalid

DEFAULT_PORT = 5650


def parse_host_port(text: str, default_port: int) -> tuple[str, int]:
    """Accepts `HOST`, `HOST:PORT`, `:PORT`, `[V6]:PORT` and a bare IPv6 address."""
    host, port = text, str(default_port)
    if text.startswith("["):
        host, bracket, rest = text[1:].partition("]")
        if rest or not bracket:
            port = rest[1:] if rest.startswith(":") else ""
    elif text.count(":") == 1:
        host, _, port = text.partition(":")
    port_fits = port.isascii() and port.isdigit() and len(port) <= 5 and int(port) <= 65535
    if not port_fits or not host.isprintable() or any(char in host for char in " /@[]"):
        raise Invalid(f"{text!r} is not an address; write HOST, HOST:PORT or [IPV6]:PORT")
    return host, int(port)


def format_host_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def local_socket_name(port: int) -> bytes:
    """The abstract Unix socket that stands beside a TCP port."""
    return b"\0ckptserver-%d" % port
