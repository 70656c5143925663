#!/bin/sh
# What the desktop needs from root after a boot.
set -eu

install --directory --mode 1777 /tmp/.X11-unix /tmp/.ICE-unix

# The files lie where only root can look, and are shown at /quarantine without the right to run.
# Until that mount is made the folder is root's, so a download fails and is not left runnable.
if ! mountpoint --quiet /quarantine; then
  install --directory --mode 700 /var/lib/quarantine
  install --directory --owner user --group user /var/lib/quarantine/files
  install --directory /quarantine
  mount --bind -o noexec,nosuid,nodev /var/lib/quarantine/files /quarantine
fi

# Chromium does not read the system's certificates.
printf '{"CACertificates": ["%s"]}\n' "$(grep -v -e ----- /etc/ssl/berth-root.pem | tr -d '\n')" \
  > /etc/chromium/policies/managed/berth-root.json
