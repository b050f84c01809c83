"""The resource `skyiac:ssh:Key`: a stack's SSH key, which exists in the state alone."""

from skyiac.targets.api.provider import Properties, ResourceHandler, secret_output


class SshKey(ResourceHandler):
    """Generates the key pair. The resource's id is the public key."""

    def create(self, inputs: Properties) -> tuple[str, Properties]:
        from cryptography.hazmat.primitives import serialization as form
        from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

        key = Ed25519PrivateKey.generate()
        private = key.private_bytes(form.Encoding.PEM, form.PrivateFormat.OpenSSH, form.NoEncryption()).decode()
        public = key.public_key().public_bytes(form.Encoding.OpenSSH, form.PublicFormat.OpenSSH).decode()
        return f"{public} skyiac", {**inputs, "privateKey": secret_output(private)}

    def update(self, state: Properties, inputs: Properties) -> Properties:
        return {**state, **inputs}
