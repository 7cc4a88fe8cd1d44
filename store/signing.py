"""Ed25519 signatures of the shared cache's entries.

An entry's JSON has its key and the SHA-256 of each file, so a signature of that JSON covers both.
The signatures are one more member of it, which release 0.2.0 ignores.
"""

import base64
import codecs
import json
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from ortcache import host
from ortcache._common.protocol import OrtcacheError
from ortcache.config.settings import PUBLIC_KEY_PREFIX
from ortcache.store.records import SIGNATURES

Json = dict[str, Any]
# This keeps a signature that the same key has made for another purpose from counting here.
_CONTEXT = b"ortcache entry 1\n"


class Signer:
    def __init__(self, file: str) -> None:
        try:
            text = Path(file).read_bytes().removeprefix(codecs.BOM_UTF8)
            key = serialization.load_pem_private_key(text, password=None)
        except OSError as error:
            problem = f"remote.signing_key: {file} cannot be read: {error.strerror}"
            raise OrtcacheError(problem) from error
        except (ValueError, TypeError, UnsupportedAlgorithm):
            key = None
        if not isinstance(key, Ed25519PrivateKey):
            raise OrtcacheError(f"remote.signing_key: {file} is not a private key from `keygen`")
        self._key = key
        self.public_key = _public_text(key)

    def signed(self, entry: Json) -> Json:
        """Return the entry with this key's signature, beside those that it has."""
        signature = base64.b64encode(self._key.sign(_message(entry))).decode()
        return entry | {SIGNATURES: _signatures(entry) | {self.public_key: signature}}


def generate(file: str) -> str:
    """Write a new private key, which only this user can read, and return its public key."""
    key = Ed25519PrivateKey.generate()
    text = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    with open(host.open_file(file, os.O_WRONLY | os.O_CREAT | os.O_EXCL), "wb") as written:
        written.write(text)
    return _public_text(key)


def refusal(entry: Json, trusted_keys: Collection[str]) -> str | None:
    """Return None if one of these keys has signed the entry, or else what is wrong with it."""
    signatures = _signatures(entry)
    trusted = [key for key in trusted_keys if key in signatures]
    if any(_is_valid(key, signatures[key], _message(entry)) for key in trusted):
        return None
    if trusted:
        return "its signature does not match, so it was altered or moved"
    return "it is not signed by a trusted key" if signatures else "it is not signed"


def _is_valid(public_key: str, signature: Any, message: bytes) -> bool:
    raw_key = base64.b64decode(public_key.removeprefix(PUBLIC_KEY_PREFIX))
    try:
        Ed25519PublicKey.from_public_bytes(raw_key).verify(base64.b64decode(signature), message)
    except (InvalidSignature, ValueError, TypeError):
        return False
    return True


def _signatures(entry: Json) -> Json:
    found = entry.get(SIGNATURES)
    return found if isinstance(found, dict) else {}


def _message(entry: Json) -> bytes:
    signed_part = {name: value for name, value in entry.items() if name != SIGNATURES}
    return _CONTEXT + json.dumps(signed_part, sort_keys=True, separators=(",", ":")).encode()


def _public_text(key: Ed25519PrivateKey) -> str:
    return PUBLIC_KEY_PREFIX + base64.b64encode(key.public_key().public_bytes_raw()).decode()
