from skyiac.targets.api import Model


class ToyConfig(Model):
    root: str | None = None
    """The folder that holds the nodes. By default, one in your cache folder."""
    python: str = "python3"
    """The program that runs skyiac's agent on a node."""
    hourly_usd: float = 0
    """What a node pretends to cost."""
