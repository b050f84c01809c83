"""A workdir from git, brought to another commit."""

import os
import subprocess

from skyiac.agent.workdir import checkout


def test_files_that_a_job_changed_or_made_are_kept_aside(tmp_path):
    env = {"PATH": os.environ["PATH"], "HOME": str(tmp_path), "GIT_CONFIG_NOSYSTEM": "1"}
    origin, workdir = tmp_path / "origin", tmp_path / "workdir"

    def bash(script, folder):
        folder.mkdir(exist_ok=True)
        return subprocess.check_output(["bash", "-c", script], cwd=folder, env=env, text=True)

    def commit_and_check_out(edit):
        commit = "git init -q && git add . && git -c user.name=test -c user.email=test@example.com commit -qm edit"
        head = bash(f"{edit} >&2 && {commit} && git rev-parse HEAD", origin).strip()
        return bash(checkout.script({"url": str(origin), "commit": head}), workdir)

    def texts(paths):
        return {path.name: path.read_text() for path in paths if path.is_file()}

    assert commit_and_check_out("echo -n 1 | tee edited untouched") == ""
    bash("echo -n job | tee edited made model.pt", workdir)
    said = commit_and_check_out("echo -n 2 | tee edited untouched made")
    assert texts(workdir.iterdir()) == {"edited": "2", "untouched": "2", "made": "2", "model.pt": "job"}
    assert texts((tmp_path / "sky_kept").rglob("*")) == {"edited": "job", "made": "job"}
    assert "the node's own edited was in the way, and is kept in ~/sky_kept/" in said
