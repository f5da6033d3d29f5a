"""The files that every back end gives the agent: its program, its scripts and its key."""

import io
import zipfile
from collections.abc import Iterator
from datetime import datetime, timezone
from functools import cache
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

AGENT_PACKAGE = Path(__file__).parents[1] / "agent"
SCRIPTS = {
    script.name: script.read_text()
    for script in sorted((AGENT_PACKAGE / "scripts").iterdir(), key=str)
    if script.is_file()
}


@cache
def agent_archive() -> bytes:
    """The package ``agent`` as a program that Python runs from one file."""
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for path, module in _modules(AGENT_PACKAGE, "agent"):
            name = module.name if module.name == "__main__.py" else path
            archive.writestr(zipfile.ZipInfo(name), module.read_bytes(), zipfile.ZIP_DEFLATED)
    return packed.getvalue()


def _modules(folder: Path, path: str) -> Iterator[tuple[str, Path]]:
    for entry in sorted(folder.iterdir(), key=str):
        if entry.name.endswith(".py"):
            yield f"{path}/{entry.name}", entry
        elif (entry / "__init__.py").is_file():
            yield from _modules(entry, f"{path}/{entry.name}")


def new_key() -> bytes:
    """A key and its certificate. The certificate is valid whatever a node's clock says."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name.from_rfc4514_string("CN=airflow-mpi")
    since = datetime(1971, 1, 1, tzinfo=timezone.utc)
    until = datetime(2200, 1, 1, tzinfo=timezone.utc)
    builder = x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number(), since, until)
    certificate = builder.sign(key, hashes.SHA256()).public_bytes(Encoding.PEM)
    return key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()) + certificate
