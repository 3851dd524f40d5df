"""IPv4 hosts, networks and port ranges, as the old wire's settings take them."""

import re
from ipaddress import IPv4Network

from ..model.errors import Invalid


def parse_ipv4_host(text: str) -> str:
    if not re.fullmatch(r"[\w.-]+", text) or text.isdigit():
        raise Invalid(f"{text!r} is not an IPv4 address or a host name; the ports are fixed")
    return text


def parse_networks(text: str) -> tuple[IPv4Network, ...]:
    networks = []
    for item in text.replace(",", " ").split() or [text]:
        try:
            networks.append(IPv4Network(item))
        except ValueError:
            raise Invalid(
                f"{item!r} is not an IPv4 network; write it like 10.1.0.0/16 or 10.1.2.3"
            ) from None
    return tuple(networks)


def parse_port_range(text: str) -> range:
    if match := re.fullmatch(r"\s*([0-9]{1,5})\s*(?:-\s*([0-9]{1,5})\s*)?", text):
        low, high = int(match[1]), int(match[2] or match[1])
        if 0 < low <= high <= 65535:
            return range(low, high + 1)
    raise Invalid(f"{text!r} is not a range of ports; write it like 9600-9699")
