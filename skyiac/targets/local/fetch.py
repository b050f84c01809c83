"""Installs uv or conda. A node's shims run this module the first time that a script calls either."""

import sys
from functools import partial
from pathlib import Path

from skyiac import conda_forge
from skyiac.errors import SkyiacError
from skyiac.targets.local.bootstrap import uv_prefix

# There is no terminal to answer conda's questions.
_CONDARC = "channels: [conda-forge]\ndefault_channels: [conda-forge]\nalways_yes: true\n"


def main(tool: str) -> None:
    announce = partial(print, "skyiac:", file=sys.stderr, flush=True)
    try:
        if tool == "uv":
            conda_forge.ensure(uv_prefix(), ["uv"], announce)
        else:
            prefix = Path.home() / "miniconda3"  # SkyPilot's scripts look for conda here.
            conda_forge.ensure(prefix, ["conda", "pip"], announce)
            (prefix / ".condarc").write_text(_CONDARC)
    except SkyiacError as error:
        sys.exit(f"skyiac: {error}")


if __name__ == "__main__":
    main(sys.argv[1])
