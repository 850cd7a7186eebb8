#!/bin/sh
set -e
[ -d /run/systemd/system ] || exit 0

systemctl daemon-reload
