#!/bin/sh
# The template's start command. It starts no X server, since E2B's SDK brings its own screen size.
set -eu

sudo /opt/berth/prepare.sh || echo "without root, Chromium cannot download" >&2
ln --symbolic --force --no-target-directory /quarantine ~/Downloads

settings=~/.local/share/code-server/User/settings.json
[ -e "$settings" ] || install -D --mode 644 /opt/berth/editor-settings.json "$settings"

# It has no password of its own, because Berth lets nobody reach this port without a token.
exec /opt/code-server/lib/node /opt/code-server --bind-addr 127.0.0.1:49998 --auth none \
  --disable-proxy --disable-telemetry --disable-update-check ~
