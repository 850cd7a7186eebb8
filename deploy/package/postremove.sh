#!/bin/sh
set -e
# These are dpkg's and rpm's words for a removal that takes the settings with it.
case $1 in
purge | 0)
  drop_ins=/etc/systemd/system/vkubelet.service.d
  rm -f "$drop_ins/offline-key.conf" /etc/vkubelet/offline-key /etc/vkubelet/offline-key.cred
  # A folder stays if it has files of the operator's.
  rmdir "$drop_ins" /etc/vkubelet 2>/dev/null || true
  ;;
esac
[ -d /run/systemd/system ] || exit 0

systemctl daemon-reload
