"""Random keys that the state holds encrypted with the stack's passphrase or key service."""

import os
from functools import cache

from skyiac.errors import SkyiacError
from skyiac.record import Record
from skyiac.state import uploads
from skyiac.state.encryption import KEY_BYTES, DecryptionError, decrypted, encrypted, key_from
from skyiac.state.ledger import parse_stored
from skyiac.state.secrets_provider import ITERATIONS
from skyiac.state.stack import StackState

_LABEL = "key"
_UPLOAD_KEY_FILE = "upload-key.json"
_stretched = cache(key_from)


class StoredKey(Record):
    format_version: int = 1
    encrypted: str
    key_url: str | None = None
    """The key service that encrypted the key, or None if a passphrase did."""
    salt: str = ""
    iterations: int = 1


def new_key(stack: StackState) -> tuple[bytes, bytes]:
    """Returns the key, and the form of it that may be stored."""
    seal, key = stack.seal(), os.urandom(KEY_BYTES)
    if seal.key_url:
        from skyiac.engine.key_service import encrypt_with

        stored = StoredKey(encrypted=encrypt_with(seal.key_url, key.hex()), key_url=seal.key_url)
    else:
        passphrase, salt = stack.passphrase(seal), os.urandom(16)
        # A generated passphrase is as random as a key, so stretching it would only cost time.
        iterations = 1 if passphrase == stack.backend.generated_passphrase() else ITERATIONS
        wrapped = encrypted(_stretched(passphrase, salt, iterations), _LABEL, key)
        stored = StoredKey(encrypted=wrapped.hex(), salt=salt.hex(), iterations=iterations)
    return key, stored.model_dump_json().encode()


def decrypt_key(stack: StackState, raw: bytes, place: str) -> bytes | None:
    """Decrypts a stored key, or returns None if it was encrypted under another passphrase.

    `place` says where `raw` was read, for error messages.
    """
    stored = parse_stored(StoredKey.model_validate_json, raw, place)
    if stored.key_url:
        return _from_key_service(stored.key_url, stored.encrypted)
    try:
        opener = _stretched(stack.backend.passphrase(), bytes.fromhex(stored.salt), stored.iterations)
        return decrypted(opener, _LABEL, bytes.fromhex(stored.encrypted))
    except (DecryptionError, ValueError):
        return None


@cache
def _from_key_service(key_url: str, wrapped: str) -> bytes:
    from skyiac.engine.key_service import decrypt_with

    return bytes.fromhex(decrypt_with(key_url, wrapped))


def upload_key(stack: StackState) -> bytes:
    """The key with which the kept uploads were encrypted."""
    raw = stack.store.read(place := stack.key(_UPLOAD_KEY_FILE))
    if raw is None or (key := decrypt_key(stack, raw, place)) is None:
        raise SkyiacError(
            f"The kept uploads of {stack.name} were encrypted under another passphrase, or their key has gone from "
            f"the state. Set PULUMI_CONFIG_PASSPHRASE to that one, or run `skyiac up {stack.name}` in the checkout."
        )
    return key


def ensure_upload_key(stack: StackState) -> bytes:
    """Returns the stack's upload key, and makes a new one if its passphrase or key service cannot open the stored one.

    That happens if the first `up` failed before Pulumi recorded either, or if the user has changed them since. The
    caller must have the stack's lock.
    """
    raw = stack.store.read(place := stack.key(_UPLOAD_KEY_FILE))
    is_current = raw and parse_stored(StoredKey.model_validate_json, raw, place).key_url == stack.seal().key_url
    if raw and is_current and (key := decrypt_key(stack, raw, place)):
        return key
    key, stored = new_key(stack)
    uploads.drop_encrypted(stack)
    stack.store.write(place, stored)
    return key
