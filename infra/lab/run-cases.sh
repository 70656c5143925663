#!/usr/bin/env bash
# Runs the cases named in CASES, or all, on the KVM of the machine that it is started on. Then it
# ends the installation that they shared, and checks that nothing is left.
set -uo pipefail
cd "$(dirname "$0")/../.." || exit

SCRATCH=$(mktemp -d)
export SCRATCH
# shellcheck source=infra/lab/lib.sh
source infra/lab/lib.sh
readonly CASE_LIMIT=1h
passed=() failed=()

run() {
  local name=$1
  echo "lab: ---- $name"
  if timeout --foreground "$CASE_LIMIT" bash -euo pipefail -c "source infra/lab/lib.sh; $2"; then
    passed+=("$name")
    echo "lab: $name passed"
  else
    failed+=("$name")
    [[ ! -f $SERVER_LOG ]] || tail -n 30 "$SERVER_LOG" | sed 's/^/server: /'
    echo "lab: $name FAILED"
  fi
}

trap '[[ ! -d $BERTH_DATA_DIR ]] || berth down >/dev/null; rm -rf "$SCRATCH"' EXIT
for name in ${CASES:-$(basename --suffix .sh infra/lab/cases/*.sh)}; do
  run "$name" "source infra/lab/cases/$name.sh"
done
[[ ! -d $BERTH_DATA_DIR ]] || run down 'berth down; expect_nothing_left'

if ((${#failed[@]})); then
  echo "lab: FAILED: ${failed[*]} (${#passed[@]} of $((${#passed[@]} + ${#failed[@]})) passed)"
  exit 1
fi
echo "lab: passed: ${passed[*]}"
