#!/bin/sh
mkdir -p /var/lib/skyiac/agent /var/lib/skyiac/sent && cd /var/lib/skyiac || exit
# FILES
rm -f agent/halted-*
touch agent/started active /run/skyiac
nohup sh -c 'while :; do python3 -E -s -B watchdog.py; sleep 5; done' </dev/null >>watchdog.log 2>&1 &
