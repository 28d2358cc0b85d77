"""The certificate authority that lets the egress proxy decrypt traffic to brokered hosts."""

from __future__ import annotations

import hmac
import secrets
import ssl
import tempfile
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from pytest_reeval.spec.egress import as_address

_PEM = serialization.Encoding.PEM


class CertificateAuthority:
    """An authority whose key is derived from a seed, and never leaves this process's memory."""

    def __init__(self, seed: bytes) -> None:
        # A number of 31 bytes is always less than the curve's order.
        number = int.from_bytes(hmac.digest(seed, b"authority", "sha256")[:31])
        self._key = ec.derive_private_key(number + 1, ec.SECP256R1())
        self._name = _named("reeval egress proxy")
        self.pem = self._sign(self._builder(self._name, self._key, is_authority=True))

    def context_for(self, host: str) -> ssl.SSLContext:
        """Return a TLS server context with a new certificate for `host`."""
        key = ec.generate_private_key(ec.SECP256R1())
        address = as_address(host)
        name = x509.IPAddress(address) if address else x509.DNSName(host)
        certificate = self._sign(
            self._builder(_named("reeval brokered host"), key, is_authority=False)
            .add_extension(x509.SubjectAlternativeName([name]), critical=False)
            .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        )
        # The ssl module loads keys only from files, so this one is written under a password.
        password = secrets.token_hex(32).encode()
        locked = key.private_bytes(
            _PEM, serialization.PrivateFormat.PKCS8, serialization.BestAvailableEncryption(password)
        )
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.set_alpn_protocols(["http/1.1"])
        with tempfile.NamedTemporaryFile(buffering=0) as file:
            file.write(locked + certificate)
            context.load_cert_chain(file.name, password=password)
        return context

    def _builder(
        self, subject: x509.Name, key: ec.EllipticCurvePrivateKey, *, is_authority: bool
    ) -> x509.CertificateBuilder:
        """Start a certificate with every extension that strict verifiers like Python 3.13 need."""
        now = datetime.now(UTC)
        usage = x509.KeyUsage(
            digital_signature=True,
            key_cert_sign=is_authority,
            crl_sign=is_authority,
            content_commitment=False,
            key_encipherment=False,
            data_encipherment=False,
            key_agreement=False,
            encipher_only=False,
            decipher_only=False,
        )
        issuer = x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key())
        return (
            x509.CertificateBuilder()
            .subject_name(subject)
            .issuer_name(self._name)
            .public_key(key.public_key())
            .serial_number(x509.random_serial_number())
            # The clock of an engine's virtual machine falls behind while a laptop sleeps.
            .not_valid_before(now - timedelta(days=30))
            .not_valid_after(now + timedelta(days=30))
            .add_extension(x509.BasicConstraints(is_authority, None), critical=True)
            .add_extension(usage, critical=True)
            .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), False)
            .add_extension(issuer, critical=False)
        )

    def _sign(self, builder: x509.CertificateBuilder) -> bytes:
        return builder.sign(self._key, hashes.SHA256()).public_bytes(_PEM)


def _named(name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)])
