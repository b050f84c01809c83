#!/bin/sh
mkdir -p /var/lib/skyiac/agent /var/lib/skyiac/sent && cd /var/lib/skyiac || exit
# FILES
cat >/etc/systemd/system/skyiac-watchdog.service <<END_OF_FILE
[Unit]
Wants=network-online.target
After=network-online.target
Before=ssh.service sshd.service
StartLimitIntervalSec=0
[Service]
WorkingDirectory=/var/lib/skyiac
ExecStartPre=/bin/sh -c 'test -e /run/skyiac || { rm -f agent/halted-*; touch agent/started active /run/skyiac; }'
ExecStart=$(command -v python3) -E -s -B watchdog.py
Restart=on-failure
RestartSec=5
OOMScoreAdjust=-1000
[Install]
WantedBy=multi-user.target
END_OF_FILE
systemctl daemon-reload
systemctl enable --now --no-block skyiac-watchdog.service
# An upgrade of the driver takes the GPUs from a running job.
systemctl disable --now --no-block apt-daily.timer apt-daily-upgrade.timer 2>/dev/null
true
