"""The environment and the settings with which a Pulumi CLI sees skyiac's state."""

from skyiac.engine.install import pulumi_home
from skyiac.state.backend import Backend
from skyiac.state.secrets_provider import SecretsProvider


def engine_environment(backend: Backend) -> dict[str, str]:
    return backend.store.for_engine() | {"PULUMI_HOME": str(pulumi_home()), "PULUMI_SKIP_UPDATE_CHECK": "true"}


def stack_settings(seal: SecretsProvider) -> dict[str, str]:
    """For Pulumi.STACK.yaml. Without them the engine would seal the stack anew."""
    settings = {"encryptionsalt": seal.salt, "secretsprovider": seal.key_url, "encryptedkey": seal.encrypted_key}
    return {name: value for name, value in settings.items() if value}
