#!/bin/sh
set -e
# These are dpkg's and rpm's words for a removal, as against an upgrade.
case $1 in
remove | 0) ;;
*) exit 0 ;;
esac

if [ -d /run/systemd/system ]; then
  systemctl disable vkubelet.service
  systemctl stop vkubelet.service vkubelet-keeper.service vkubelet-shutdown.service
fi
cat <<'TEXT'
Removing vkubelet leaves its pods running, and its state directory (by default
/var/lib/vkubelet) in place. Unless you have run 'vkubelet reset' already, install
the package again and run it to remove them.
TEXT
