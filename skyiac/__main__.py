"""The entry point. Collecting garbage among the imports, and again at exit, slows every short command."""

import gc
import os
import sys


def main() -> None:
    if sys.getfilesystemencoding() != "utf-8":
        # A stack's or task's name becomes a file name, which must be the same in every locale.
        os.environ["PYTHONUTF8"] = "1"  # for the engine's plugin
        os.execv(sys.executable, [sys.executable, "-X", "utf8", *sys.orig_argv[1:]])
    gc.set_threshold(100_000)
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")  # the search for them reads every package's metadata
    from skyiac.cli.main import run_command_line

    try:
        run_command_line()
    finally:
        gc.freeze()


if __name__ == "__main__":
    main()
