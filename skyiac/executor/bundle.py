"""Packs the agent into one zip file, and builds the commands that start it on a node."""

import hashlib
import io
import zipfile
from functools import cache
from pathlib import Path

from skyiac import agent
from skyiac.targets.api.nodes import AgentLocation

# This script writes y if the node has this build, or writes n and then reads the zip file. The file is unpacked, so
# that Python can cache bytecode.
_BOOTSTRAP = """
import os, sys
if sys.version_info < (3, 8):
    sys.exit("the agent needs Python 3.8 or newer")
state, code = sys.argv[1:]
os.chdir(state)
is_there = os.path.isdir(code)
os.write(1, b"y" if is_there else b"n")
if not is_there:
    import io, shutil, zipfile
    aside = "%s.%d" % (code, os.getpid())
    try:
        zipfile.ZipFile(io.BytesIO(sys.stdin.buffer.read(int(sys.stdin.buffer.readline())))).extractall(aside)
        os.rename(aside, code)
    except OSError:
        shutil.rmtree(aside, ignore_errors=True)
        if not os.path.isdir(code):
            raise
sys.path.insert(0, os.path.join(state, code))
sys.argv[1:] = ["session", state]
from skyiac_agent.main import main
main()
"""


@cache
def _sources() -> dict[str, bytes]:
    top = Path(agent.__file__).parent
    modules = {f"skyiac_agent/{file.relative_to(top)}": file.read_bytes() for file in sorted(top.rglob("*.py"))}
    return {"__main__.py": b"from skyiac_agent.main import main\n\nmain()\n", **modules}


@cache
def _folder_name() -> str:
    return f"code-{hashlib.sha256(b''.join(_sources().values())).hexdigest()[:12]}"


@cache
def bundle() -> bytes:
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as zipped:
        for name, source in _sources().items():
            zipped.writestr(name, source)
    return archive.getvalue()


def session_command(site: AgentLocation) -> list[str]:
    return [site.python, "-I", "-S", "-Xutf8", "-c", _BOOTSTRAP, site.folder, _folder_name()]


def role_command(site: AgentLocation, role: str, argument: str) -> list[str]:
    """Returns the command for another agent process. It works only after a session has installed this build."""
    return [site.python, "-I", "-S", "-Xutf8", f"{site.folder}/{_folder_name()}", role, site.folder, argument]
