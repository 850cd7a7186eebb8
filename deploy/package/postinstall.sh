#!/bin/sh
# Starts and enables nothing. An upgrade restarts the agent, and never the keeper.
set -e
[ -d /run/systemd/system ] || exit 0

systemctl daemon-reload
# try-restart would pass over an agent that is still waiting for the API server.
case $(systemctl is-active vkubelet.service) in
active | activating) systemctl --no-block restart vkubelet.service ;;
esac
