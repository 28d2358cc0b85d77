"""Makes a sandbox trust the certificates of the egress proxy and of the user's company."""

from __future__ import annotations

import asyncio
import functools
import hashlib
import ssl
import struct
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from pytest_reeval.common.host import Host
from pytest_reeval.sandbox.certificates import BUNDLE_VARIABLES, NODE_VARIABLE, certificates_in
from pytest_reeval.sandbox.sandbox import Sandbox

_FOLDER = ".reeval/certificates"
_SYSTEM_BUNDLES = (
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/cert.pem",
)

# For each image and set of host bundles: the image's certificates, and those only the host has.
_known: dict[tuple[str, ...], tuple[bytes, bytes]] = {}


@dataclass(frozen=True)
class TrustSettings:
    files: dict[str, bytes] = field(default_factory=dict)
    variables: dict[str, str] = field(default_factory=dict)
    java_store: str | None = None
    """The path of the same certificates in a form that Java reads."""


async def trust(sandbox: Sandbox, image: str, host: Host, proxy: bytes | None) -> TrustSettings:
    """Return the files and variables for the certificates that the sandbox's image lacks."""
    names = (*BUNDLE_VARIABLES, NODE_VARIABLE)
    bundles = sorted({path for name in names if (path := host.variables.get(name))})
    if not bundles and not proxy:
        return TrustSettings()
    key = (image, *bundles)
    if key not in _known:
        own = await _system_bundle(sandbox)
        _known[key] = own, await asyncio.to_thread(_missing_from, own, bundles)
    own, extra = _known[key]
    extra += proxy or b""
    if not extra:
        return TrustSettings()
    folder = f"{sandbox.home}/{_FOLDER}"
    bundle, store = f"{folder}/all.pem", f"{folder}/all.jks"
    files = {
        bundle: b"%s\n%s" % (own, extra),
        store: _java_store([*_java_entries(own), *_java_entries(extra)]),
        f"{folder}/extra.pem": extra,
    }
    variables = dict.fromkeys(BUNDLE_VARIABLES, bundle) | {NODE_VARIABLE: f"{folder}/extra.pem"}
    # Elsewhere, a file that names the home folder would keep setup from being shared.
    if sandbox.has_own_loopback:
        # Apt would download as a user of its own, who may not be able to read the home folder.
        apt = f'Acquire::https::CAInfo "{bundle}";\nAPT::Sandbox::User "root";\n'
        files[f"{folder}/apt.conf"], variables["APT_CONFIG"] = apt.encode(), f"{folder}/apt.conf"
    return TrustSettings(files, variables, store)


def _java_store(entries: list[bytes]) -> bytes:
    """Return a key store in Java's JKS format, which every Java reads without its password."""
    store = b"\xfe\xed\xfe\xed" + struct.pack(">II", 2, len(entries)) + b"".join(entries)
    salted = "changeit".encode("utf-16-be") + b"Mighty Aphrodite" + store
    return store + hashlib.sha1(salted, usedforsecurity=False).digest()


@functools.lru_cache(maxsize=16)
def _java_entries(bundle: bytes) -> list[bytes]:
    entries = []
    for pem in _certificates(bundle).values():
        with suppress(ValueError):
            der = ssl.PEM_cert_to_DER_cert(pem)
            alias = hashlib.sha256(der).hexdigest().encode()
            # The fields are the kind of entry, its alias, its time, and the certificate's type.
            head = struct.pack(">IH64sQH5sI", 2, len(alias), alias, 0, 5, b"X.509", len(der))
            entries.append(head + der)
    return entries


async def _system_bundle(sandbox: Sandbox) -> bytes:
    for path in _SYSTEM_BUNDLES:
        if bundle := await sandbox.read(path):
            return bundle
    import certifi

    return Path(certifi.where()).read_bytes()


def _missing_from(bundle: bytes, paths: list[str]) -> bytes:
    missing: dict[str, str] = {}
    for path in paths:
        with suppress(OSError):
            missing |= _certificates(Path(path).read_bytes())
    present = _certificates(bundle)
    return "".join(f"{pem}\n" for body, pem in missing.items() if body not in present).encode()


def _certificates(bundle: bytes) -> dict[str, str]:
    return {"".join(pem.split()): pem for pem in certificates_in(bundle.decode(errors="replace"))}
