#!/usr/bin/env bash
# Has systemd check the units, without installing or running them.
set -euo pipefail
cd "$(dirname "$0")/systemd"

# In tenths, on systemd's scale from 0 to 10.
readonly MOST_EXPOSURE=20
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
# It wants the program to exist, and only warns of a misspelt setting.
for unit in *.service; do
  sed 's|/usr/bin/berth|/bin/true|' "$unit" >"$scratch/$unit"
done
if ! complaints=$(systemd-analyze verify --man=no "$scratch"/*.service 2>&1) ||
  [[ $complaints == *berth* ]]; then
  echo "$complaints" >&2
  exit 1
fi
systemd-analyze security --offline=yes --threshold="$MOST_EXPOSURE" --no-pager \
  "$scratch/berth-serve.service" | tail -n 1
