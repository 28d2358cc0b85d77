"""Makes a sandbox trust the certificates of the egress proxy and of the user's company."""

from __future__ import annotations

import asyncio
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
    return TrustSettings(
        files={f"{folder}/all.pem": b"%s\n%s" % (own, extra), f"{folder}/extra.pem": extra},
        variables=dict.fromkeys(BUNDLE_VARIABLES, f"{folder}/all.pem")
        | {NODE_VARIABLE: f"{folder}/extra.pem"},
    )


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
