"""The certificates and the admin token of one API server."""

import ipaddress
import secrets
import ssl
import urllib.request
from base64 import b64encode
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

import yaml
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

_API_NAMES = ("localhost", "kubernetes", "kubernetes.default.svc", "kubernetes.default.svc.cluster.local")


@dataclass(frozen=True)
class Credentials:
    """A folder holding a CA, one certificate that every component shares, and an admin token."""

    folder: Path

    @property
    def ca_file(self) -> Path:
        return self.folder / "ca.crt"

    @property
    def certificate_file(self) -> Path:
        return self.folder / "server.crt"

    @property
    def key_file(self) -> Path:
        return self.folder / "server.key"

    @property
    def token_file(self) -> Path:
        return self.folder / "tokens.csv"

    @property
    def token(self) -> str:
        return self.token_file.read_text().partition(",")[0]

    def create(self, addresses: Sequence[str]) -> None:
        """Write new credentials, valid for a server at these IP addresses."""
        self.folder.mkdir(mode=0o700, parents=True)
        ca_key, key = ec.generate_private_key(ec.SECP256R1()), ec.generate_private_key(ec.SECP256R1())
        signing_only = x509.KeyUsage(True, False, False, False, False, True, True, False, False)
        ca = (
            _certificate("sandbox-ca", ca_key, ca_key)
            .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
            .add_extension(signing_only, critical=True)
        )
        names: list[x509.GeneralName] = [x509.DNSName(name) for name in _API_NAMES]
        names += [x509.IPAddress(ipaddress.ip_address(address)) for address in addresses]
        server = _certificate("sandbox", key, ca_key).add_extension(
            x509.SubjectAlternativeName(names), critical=False
        )
        pem = serialization.Encoding.PEM
        self.ca_file.write_bytes(ca.sign(ca_key, hashes.SHA256()).public_bytes(pem))
        self.certificate_file.write_bytes(server.sign(ca_key, hashes.SHA256()).public_bytes(pem))
        self.key_file.write_bytes(
            key.private_bytes(
                pem, serialization.PrivateFormat.TraditionalOpenSSL, serialization.NoEncryption()
            )
        )
        self.token_file.write_text(f"{secrets.token_hex(24)},admin,admin,system:masters\n")

    def write_kubeconfig(self, path: Path, url: str) -> None:
        """Write a self-contained kubeconfig for the admin, readable by its owner only."""
        cluster = {"server": url, "certificate-authority-data": b64encode(self.ca_file.read_bytes()).decode()}
        context = {"cluster": "sandbox", "user": "admin", "namespace": "default"}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "sandbox", "cluster": cluster}],
            "users": [{"name": "admin", "user": {"token": self.token}}],
            "contexts": [{"name": "sandbox", "context": context}],
            "current-context": "sandbox",
        }
        path.touch(mode=0o600)
        path.write_text(yaml.safe_dump(config))

    def read(self, url: str) -> str:
        """Return what the server answers to the admin, or nothing if it refuses or is not there yet."""
        tls = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=self.ca_file))
        opener = urllib.request.build_opener(tls, urllib.request.ProxyHandler({}))
        request = urllib.request.Request(url, headers={"Authorization": f"Bearer {self.token}"})
        try:
            with opener.open(request, timeout=10) as response:
                return str(response.read().decode())
        except OSError:
            return ""


def _certificate(
    name: str, key: ec.EllipticCurvePrivateKey, ca_key: ec.EllipticCurvePrivateKey
) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    return (
        x509.CertificateBuilder()
        .subject_name(x509.Name.from_rfc4514_string(f"CN={name}"))
        .issuer_name(x509.Name.from_rfc4514_string("CN=sandbox-ca"))
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - timedelta(days=1))
        .not_valid_after(now + timedelta(days=365))
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
        .add_extension(
            x509.AuthorityKeyIdentifier.from_issuer_public_key(ca_key.public_key()), critical=False
        )
    )
