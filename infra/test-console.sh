#!/usr/bin/env bash
# Lints the console, and tests it in Chromium against a server of its own.
#
#   infra/test-console.sh PATH_TO_BERTH [--update-client]
#
# With --update-client it only generates the console's client anew, from that server's API.
set -euo pipefail

BERTH_BIN=$(realpath "${1:?usage: infra/test-console.sh PATH_TO_BERTH [--update-client]}")
export BERTH_BIN
cd "$(dirname "$0")/../console"
npm ci --ignore-scripts --no-audit --no-fund

if [[ ${2-} == --update-client ]]; then
  UPDATE_CLIENT=1 npm test -- client.spec
  exec npm run typecheck
fi

# Goes on after a failure, so that one run shows them all.
status=0
for script in lint typecheck test; do
  npm run "$script" || status=1
done
exit "$status"
