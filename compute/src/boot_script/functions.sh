#!/bin/sh
set -eu
umask 022
PATH=$PATH:/usr/sbin:/sbin:/usr/local/bin:/opt/homebrew/bin
# Set SOLOPOD_ROOT to try this script in a folder.
root=${SOLOPOD_ROOT:-}
agent=$root/usr/local/bin/vm-agent

# Cloud-init runs a boothook at every boot, and before other services. What fails that early is left to a copy of this
# script, which runs at the end of the first boot.
case $0 in
  */boothooks/*)
    early=${0%/boothooks/*}
    [ ! -e "$early/solopod-ran" ] || exit 0
    : >"$early/solopod-ran"
    mkdir -p "$early/scripts"
    trap '[ $? = 0 ] || cp "$0" "$early/scripts/solopod"' EXIT
    ;;
  *) early= ;;
esac

fail() {
  [ -z "$early" ] || exit 1
  echo "solopod: $1" >&2
  exit 1
}

# put MODE PATH TEXT
put() {
  mkdir -p "$root${2%/*}"
  printf %s "$3" >"$root$2"
  chmod "$1" "$root$2"
}

# trust PEM
trust() {
  put 644 /etc/solopod/trusted.pem "$1"
  if [ -w "$root/etc/pki/ca-trust/source/anchors" ]; then
    put 644 /etc/pki/ca-trust/source/anchors/solopod.pem "$1"
    update-ca-trust
  elif [ -w "$root/usr/local/share/ca-certificates" ]; then
    put 644 /usr/local/share/ca-certificates/solopod.crt "$1"
    update-ca-certificates
  fi
}

from_https() {
  if command -v curl >/dev/null; then curl -fsSL --connect-timeout 10 -o "$2" "$1"; else wget -q -O "$2" "$1"; fi
}

from_s3() {
  aws s3 cp --only-show-errors "$1" "$2"
}

retry() {
  if [ -n "$early" ]; then "$@"; return; fi
  for pause in 1 2 4 8 16; do
    if "$@"; then return; fi
    sleep $pause
  done
  "$@"
}

from_apt() {
  apt-get -q update && DEBIAN_FRONTEND=noninteractive apt-get -qy --no-install-recommends install "$@"
}

# need PROGRAM:PACKAGE...
need() {
  missing=
  for pair; do "${pair%:*}" --version >/dev/null 2>&1 || missing="$missing ${pair#*:}"; done
  if [ -z "$missing" ]; then return; fi
  # A package may start a service, which would wait for this boothook to end.
  [ -z "$early" ] || exit 1
  if command -v dnf >/dev/null; then
    retry dnf -qy install $missing
  else
    command -v apt-get >/dev/null && retry from_apt $missing
  fi || fail "the image lacks these packages, and they could not be installed:$missing"
}

# download FUNCTION URL SHA256
download() {
  mkdir -p "${agent%/*}"
  retry "$1" "$2" "$agent.part" || fail "cannot download the agent"
  if command -v sha256sum >/dev/null; then sum=$(sha256sum <"$agent.part"); else sum=$(shasum -a 256 <"$agent.part"); fi
  if [ "${sum%% *}" != "$3" ]; then
    rm -f "$agent.part"
    fail "the agent's SHA-256 is ${sum%% *}, not $3"
  fi
  chmod 755 "$agent.part"
  mv "$agent.part" "$agent"
}

# receive SCRIPT PORT SIZE SHA256
receive() {
  [ ! -x "$agent" ] || [ "$(sha256sum <"$agent")" != "$4  -" ] || return 0
  mkdir -p "${agent%/*}"
  python3 -ISc "$@" "$agent" || fail "the controller did not send the agent, or the image has no python3"
}

# start_on_linux UNIT
start_on_linux() {
  if [ -d "$root/run/systemd/system" ]; then
    put 644 /etc/systemd/system/solopod-agent.service "$1"
    # `systemctl enable` would reload every unit.
    mkdir -p "$root/etc/systemd/system/multi-user.target.wants"
    ln -sf ../solopod-agent.service "$root/etc/systemd/system/multi-user.target.wants/"
    systemctl restart --no-block solopod-agent.service
  else
    "$root/etc/solopod/start"
  fi
}

# start_on_macos PLIST
start_on_macos() {
  if command -v launchctl >/dev/null; then
    put 644 /Library/LaunchDaemons/io.solopod.agent.plist "$1"
    launchctl bootout system/io.solopod.agent 2>/dev/null || true
    launchctl bootstrap system "$root/Library/LaunchDaemons/io.solopod.agent.plist"
  else
    "$root/etc/solopod/start"
  fi
}

