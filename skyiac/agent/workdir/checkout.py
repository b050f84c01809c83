"""Writes the lines of bash that check out a git workdir's commit before a script starts."""

from __future__ import annotations

from shlex import quote
from typing import TYPE_CHECKING

from .kept import new_folder_name

if TYPE_CHECKING:
    from ..protocol.messages import Checkout

# The token stays in the environment, so it is in no file and no argument list.
CREDENTIAL_HELPER = '!f() { [ -z "$GIT_TOKEN" ] || printf "username=x-access-token\\npassword=%s\\n" "$GIT_TOKEN"; }; f'

# Not every server serves a commit by its id, so the second fetch takes all branches and tags.
_SCRIPT = """\
(
  export GIT_TERMINAL_PROMPT=0
  git() {{ command git -c credential.helper={helper} -c init.defaultBranch=main "$@"; }}
  in_the_way() {{
    git rev-parse -q --verify HEAD >/dev/null || {{ git ls-tree -r -z --name-only {commit}; return; }}
    git diff -z --name-only --no-renames --ignore-submodules --diff-filter=AMT HEAD
    git diff -z --name-only --no-renames --ignore-submodules --diff-filter=A HEAD {commit}
  }}
  keep_aside() {{
    while IFS= read -r -d '' path; do
      [ -e "$path" ] || [ -L "$path" ] || continue
      [ ! -d "$path" ] || [ -L "$path" ] || [ -n "$(ls -A -- "$path")" ] || continue
      command mkdir -p {kept}/"$(dirname -- "$path")" && command mv -- "$path" {kept}/"$path" || return
      printf 'skyiac: the node'\\''s own %s was in the way, and is kept in %s.\\n' "$path" '{kept}'
    done < <(in_the_way)
  }}
  [ -d .git ] || git init -q || exit
  [ "$(git rev-parse -q --verify HEAD)" != {commit} ] || exit 0
  git config remote.origin.url {url} && git config remote.origin.fetch '+refs/heads/*:refs/remotes/origin/*' &&
    {{ git fetch -q --depth 1 origin {commit} 2>/dev/null || git fetch -q --tags origin; }} &&
    keep_aside && git checkout -q --force --detach {commit} && git submodule -q update --init --recursive
) || {{ echo "skyiac: could not check out the workdir. A private one takes the secret GIT_TOKEN."; exit 128; }}
"""


def script(checkout: Checkout | None) -> str:
    if not checkout:
        return ""
    url, commit = quote(checkout["url"]), quote(checkout["commit"])
    return _SCRIPT.format(helper=quote(CREDENTIAL_HELPER), url=url, commit=commit, kept=new_folder_name())
