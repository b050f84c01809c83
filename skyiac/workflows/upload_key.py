"""The random key of a stack's kept uploads. The state holds it encrypted with the stack's passphrase or key service."""

import os
from functools import cache

from skyiac.errors import SkyiacError
from skyiac.record import Record
from skyiac.state import kept_uploads
from skyiac.state.encryption import KEY_BYTES, DecryptionError, decrypted, encrypted, key_from
from skyiac.state.ledger import parse_stored
from skyiac.state.sealing import ITERATIONS
from skyiac.state.stack import StackState

_NAME = "upload-key.json"


class _StoredKey(Record):
    format_version: int = 1
    encrypted: str
    key_url: str | None = None
    """None where a passphrase is used."""
    salt: str = ""
    iterations: int = 1


def upload_key(stack: StackState) -> bytes:
    """The key with which the kept uploads were encrypted."""
    stored = _read(stack)
    if stored is None or (key := _opened(stack, stored)) is None:
        raise SkyiacError(
            f"The kept uploads of {stack.name} were encrypted under another passphrase, or their key has gone from "
            f"the state. Set PULUMI_CONFIG_PASSPHRASE to that one, or run `skyiac up {stack.name}` in the checkout."
        )
    return key


def ensure_upload_key(stack: StackState) -> bytes:
    """Makes a key unless the stack's own passphrase or key service opens the stored one. It takes the stack's lock.

    They can differ if the first `up` failed before Pulumi recorded either, or if the user has changed them since.
    """
    seal, stored = stack.seal(), _read(stack)
    if stored and stored.key_url == seal.key_url and (key := _opened(stack, stored)):
        return key
    key = os.urandom(KEY_BYTES)
    if seal.key_url:
        from skyiac.engine.key_service import encrypt_with

        stored = _StoredKey(encrypted=encrypt_with(seal.key_url, key.hex()), key_url=seal.key_url)
    else:
        passphrase, salt = stack.passphrase(seal), os.urandom(16)
        # A generated passphrase is as random as a key, so stretching it would only cost time.
        iterations = 1 if passphrase == stack.backend.generated_passphrase() else ITERATIONS
        wrapped = encrypted(_stretched(passphrase, salt, iterations), _NAME, key)
        stored = _StoredKey(encrypted=wrapped.hex(), salt=salt.hex(), iterations=iterations)
    kept_uploads.drop_encrypted(stack)
    stack.store.write(stack.key(_NAME), stored.model_dump_json().encode())
    return key


def _read(stack: StackState) -> _StoredKey | None:
    raw = stack.store.read(key := stack.key(_NAME))
    return None if raw is None else parse_stored(_StoredKey.model_validate_json, raw, key)


def _opened(stack: StackState, stored: _StoredKey) -> bytes | None:
    if stored.key_url:
        return _from_key_service(stored.key_url, stored.encrypted)
    try:
        opener = _stretched(stack.backend.passphrase(), bytes.fromhex(stored.salt), stored.iterations)
        return decrypted(opener, _NAME, bytes.fromhex(stored.encrypted))
    except (DecryptionError, ValueError):
        return None


@cache
def _from_key_service(key_url: str, wrapped: str) -> bytes:
    from skyiac.engine.key_service import decrypt_with

    return bytes.fromhex(decrypt_with(key_url, wrapped))


_stretched = cache(key_from)
