"""The key of a stack's kept uploads."""

from skyiac.errors import SkyiacError
from skyiac.state import kept_uploads
from skyiac.state.ledger import parse_stored
from skyiac.state.stack import StackState
from skyiac.workflows.stack_keys import StoredKey, new_key, opened_key

_NAME = "upload-key.json"


def upload_key(stack: StackState) -> bytes:
    """The key with which the kept uploads were encrypted."""
    raw = stack.store.read(place := stack.key(_NAME))
    if raw is None or (key := opened_key(stack, raw, place)) is None:
        raise SkyiacError(
            f"The kept uploads of {stack.name} were encrypted under another passphrase, or their key has gone from "
            f"the state. Set PULUMI_CONFIG_PASSPHRASE to that one, or run `skyiac up {stack.name}` in the checkout."
        )
    return key


def ensure_upload_key(stack: StackState) -> bytes:
    """Makes a key unless the stack's own passphrase or key service opens the stored one. It takes the stack's lock.

    They can differ if the first `up` failed before Pulumi recorded either, or if the user has changed them since.
    """
    raw = stack.store.read(place := stack.key(_NAME))
    is_current = raw and parse_stored(StoredKey.model_validate_json, raw, place).key_url == stack.seal().key_url
    if raw and is_current and (key := opened_key(stack, raw, place)):
        return key
    key, stored = new_key(stack)
    kept_uploads.drop_encrypted(stack)
    stack.store.write(place, stored)
    return key
