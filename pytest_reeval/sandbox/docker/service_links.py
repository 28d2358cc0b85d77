"""Sets up the network between a sandbox and its services, with nothing outside their namespaces.

This runs in a container, with the standard library alone. It speaks netlink itself, since an image
need not have `ip`.

    sandbox ADDRESS       In the sandbox's namespace: add an address.
    bridge ADDRESS NAME   There too: make a bridge with that address, and a link from it to eth0
                          in the namespace of process 1.
    service ADDRESS       In that other namespace: give eth0 its address.
"""

import _socket
import os
import struct
import sys

PREFIX_LENGTH = 24

_NEW_LINK, _NEW_ADDRESS = 16, 20
_REQUEST, _ACKNOWLEDGE, _CREATE = 0x1, 0x4, 0x400
_NAME, _MASTER, _LINK_INFO, _NAMESPACE_PID = 3, 10, 18, 19
_KIND, _DATA, _PEER, _LOCAL_ADDRESS = 1, 2, 1, 2


def _attribute(kind: int, data: bytes) -> bytes:
    return struct.pack("HH", 4 + len(data), kind) + data + bytes(-len(data) % 4)


def _link(name: str, *attributes: bytes, is_up: bool = True) -> bytes:
    header = struct.pack("BxHiII", 0, 0, 0, is_up, is_up)
    return header + _attribute(_NAME, f"{name}\0".encode()) + b"".join(attributes)


def _request(kind: int, body: bytes) -> None:
    kernel = _socket.socket(_socket.AF_NETLINK, _socket.SOCK_RAW)
    flags = _REQUEST | _ACKNOWLEDGE | _CREATE
    kernel.send(struct.pack("IHHII", 16 + len(body), kind, flags, 1, 0) + body)
    (error,) = struct.unpack_from("i", kernel.recv(4096), 16)
    if error:
        raise OSError(-error, os.strerror(-error))


def _set_address(name: str, address: str, length: int = PREFIX_LENGTH) -> None:
    header = struct.pack("BBBBI", _socket.AF_INET, length, 0, 0, _socket.if_nametoindex(name))
    _request(_NEW_ADDRESS, header + _attribute(_LOCAL_ADDRESS, _socket.inet_aton(address)))


def sandbox(address: str) -> None:
    _set_address("lo", address, 32)


def bridge(address: str, name: str) -> None:
    try:
        _request(_NEW_LINK, _link("services", _attribute(_LINK_INFO, _attribute(_KIND, b"bridge"))))
        _set_address("services", address)
    except FileExistsError:
        pass  # It was made for another service.
    peer = _link("eth0", _attribute(_NAMESPACE_PID, struct.pack("I", 1)), is_up=False)
    veth = _attribute(_KIND, b"veth") + _attribute(_DATA, _attribute(_PEER, peer))
    master = _attribute(_MASTER, struct.pack("I", _socket.if_nametoindex("services")))
    _request(_NEW_LINK, _link(name, master, _attribute(_LINK_INFO, veth)))


def service(address: str) -> None:
    _set_address("eth0", address)
    _request(_NEW_LINK, _link("eth0"))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
