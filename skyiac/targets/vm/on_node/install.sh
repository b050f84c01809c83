#!/bin/sh
# Installs packages, on the machine or in its container.
[ "$(id -u)" = 0 ] || exec sudo -n "$0" "$@"
export DEBIAN_FRONTEND=noninteractive
if command -v apt-get >/dev/null; then
  apt-get update -qq
  exec apt-get install -qq --no-install-recommends "$@" >/dev/null
fi
command -v apk >/dev/null && exec apk add -q "$@"
for tool in dnf microdnf yum; do
  command -v $tool >/dev/null && exec $tool install -y "$@" >/dev/null
done
echo "there is no package manager" >&2
exit 1
