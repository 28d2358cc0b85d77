"""Which addresses the gateway connects to on a sandbox's behalf."""

from __future__ import annotations

from ipaddress import IPv6Address, ip_address, ip_network

# Cloud metadata services that are outside the link-local ranges.
_METADATA = frozenset(
    ip_address(address)
    for address in (
        "100.100.100.200",
        "168.63.129.16",
        "192.0.0.192",
        "fd00:ec2::23",
        "fd00:ec2::254",
        "fd20:ce::254",
    )
)

# Compatible, mapped, translated, NAT64 (twice), Teredo and 6to4.
_IPV4_IN_IPV6 = tuple(
    ip_network(network)
    for network in (
        "::/96",
        "::ffff:0:0/96",
        "::ffff:0:0:0/96",
        "64:ff9b::/96",
        "64:ff9b:1::/48",
        "2001::/32",
        "2002::/16",
    )
)

_THIS_NETWORK = ip_network("0.0.0.0/8")


def objection(text: str, *, listed: bool) -> str | None:
    """What kind of address this is, if it is one to refuse. `listed` lets private ones through."""
    address = ip_address(text.partition("%")[0])
    if address.is_loopback or address.is_unspecified or address in _THIS_NETWORK:
        return "a loopback address"
    if address.is_link_local or address in _METADATA:
        return "a link-local or metadata address"
    if any(address in network for network in _IPV4_IN_IPV6):
        return "an IPv4 address inside an IPv6 one"
    if address.is_multicast or address.is_reserved:
        return "a reserved address"
    is_site_local = isinstance(address, IPv6Address) and address.is_site_local
    if (is_site_local or not address.is_global) and not listed:
        return "a private address, which is reachable only if its host is listed by name in egress"
    return None
