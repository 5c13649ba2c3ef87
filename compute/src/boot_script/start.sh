#!/bin/sh
# Starts the agent, and keeps it running, where there is no init system.
root=${SOLOPOD_ROOT:-}
mkdir -p "$root/var/log"
detach=nohup
if command -v setsid >/dev/null; then detach=setsid; fi
$detach sh -c 'while [ -x "$0" ]; do "$0"; sleep 1; done' "$root/etc/solopod/serve" \
  </dev/null >>"$root/var/log/solopod-agent.log" 2>&1 &
