"""A throwaway certificate."""

from dataclasses import dataclass
from pathlib import Path

from ..processes import need, run


@dataclass(frozen=True)
class Certificate:
    chain: Path
    key: Path


def self_signed(folder: Path, host: str) -> Certificate:
    need("openssl")
    made = Certificate(folder / "cert.pem", folder / "key.pem")
    key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-keyout", made.key]
    names = ["-subj", "/CN=bench", "-addext", f"subjectAltName=IP:{host}"]
    run(["openssl", "req", "-x509", "-days", 2, *key, *names, "-out", made.chain])
    return made
