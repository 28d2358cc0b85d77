"""The variables that tell programs which certificate authorities to trust."""

from __future__ import annotations

import re

BUNDLE_VARIABLES = (
    "SSL_CERT_FILE",
    "REQUESTS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
    "GIT_SSL_CAINFO",
    "PIP_CERT",
    "CARGO_HTTP_CAINFO",
)
"""Each of these names a file that replaces a program's own list."""

NODE_VARIABLE = "NODE_EXTRA_CA_CERTS"
"""This names a file that Node adds to its own list."""

_CERTIFICATE = re.compile(r"-----BEGIN CERTIFICATE-----[^-]+-----END CERTIFICATE-----")


def certificates_in(bundle: str) -> list[str]:
    """Return the certificates in a PEM file, without any private key that it also holds."""
    return _CERTIFICATE.findall(bundle)
