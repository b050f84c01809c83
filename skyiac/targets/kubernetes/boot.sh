fail() { echo "skyiac: $1" >/dev/termination-log; echo "skyiac: $1" >&2; exit 1; }
trap 'exit 143' TERM
cd /.skyiac
cat >install <<'END'
#!/bin/sh
[ "$(id -u)" = 0 ] || { echo "the pod does not run as root"; exit 1; }
export DEBIAN_FRONTEND=noninteractive
has() { command -v "$1" >/dev/null; }
if has apt-get; then apt-get update -qq && exec apt-get install -qq --no-install-recommends ca-certificates "$@" >/dev/null
elif has apk; then exec apk add -q "$@"; fi
for tool in dnf microdnf yum; do has $tool && exec $tool install -y "$@" >/dev/null; done
echo "no package manager could be used"; exit 1
END
cat >link <<'END'
#!/bin/sh
probe='import os, sys, json, socket, zlib; assert sys.version_info >= (3, 8); print(os.path.realpath(sys.executable))'
for python in python3 python /opt/conda/bin/python3 /usr/bin/python3; do
  real=$("$python" -I -S -c "$probe" 2>/dev/null) && exec ln -sf "$real" /.skyiac/skyiac-agent
done
exit 1
END
chmod +x install link
look() {
  missing=
  ./link || missing=" python3"
  command -v bash >/dev/null || missing="$missing bash"
}
look
[ -z "$missing" ] || { ./install $missing >install.log 2>&1 & wait $!; look; }
[ -z "$missing" ] || fail "the image lacks$missing, which could not be installed ($(tail -n 1 install.log)). Use an image with bash and Python 3.8 or newer."
[ "${HOME:-/}" != / ] && [ -w "$HOME" ] || export HOME=/.skyiac/home
mkdir -p agent home
cat >new <<END
#!/bin/sh
export HOME="$HOME" SKYIAC_NODE=/.skyiac/agent SKYIAC_LAUNCHER=/.skyiac/start
[ -x /.skyiac/skyiac-agent ] || /.skyiac/link || { echo "the pod has no Python any more" >&2; exit 1; }
exec /.skyiac/skyiac-agent "\$@"
END
chmod +x new && mv new start
export SKYIAC_LAUNCHER=/.skyiac/start
waited=0
until [ -e agent/keeper ]; do
  [ -e /.skyiac-job/agent ] && cp /.skyiac-job/agent agent/keeper && break
  [ $((waited += 1)) -le 18000 ] || fail "no work reached this pod within an hour of its start, so it ended itself."
  sleep 0.2
done
exec /.skyiac/skyiac-agent -I -S /.skyiac/agent/keeper keeper /.skyiac/agent "$1" /.skyiac-job/parcel /dev/termination-log
