#!/bin/sh
# uv's "system" Python would be the machine's, which is root's. For a task it is the first one on the PATH.
uv=$(PATH=$(printf %s "$PATH" | sed 's|/var/lib/skyiac/bin:||g') command -v uv)
case " $* " in " pip "*" --system "*) export UV_PYTHON="${UV_PYTHON:-$(command -v python)}" ;; esac
exec "$uv" "$@"
