"""How programs are told which certificate authorities to trust."""

from __future__ import annotations

import re

BUNDLE_VARIABLES = (
    "SSL_CERT_FILE",
    "REQUESTS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
    "GIT_SSL_CAINFO",
    "PIP_CERT",
)
"""Each names a file that replaces a program's own list."""

NODE_VARIABLE = "NODE_EXTRA_CA_CERTS"
"""It names a file that adds to Node's."""

_CERTIFICATE = re.compile(r"-----BEGIN CERTIFICATE-----[^-]+-----END CERTIFICATE-----")


def certificates_in(bundle: str) -> list[str]:
    """Without any private key that shares their file."""
    return _CERTIFICATE.findall(bundle)
