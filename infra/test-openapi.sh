#!/usr/bin/env bash
# Runs schemathesis against a server's own openapi.json, as root. Generated input names hosts, so
# the server and the tool run in a network namespace that has only loopback.
#
#   [SEED=1] [EXAMPLES=25] infra/test-openapi.sh PATH_TO_BERTH [SCHEMATHESIS_FLAG...]
set -euo pipefail

berth=$(realpath "${1:?usage: infra/test-openapi.sh PATH_TO_BERTH [SCHEMATHESIS_FLAG...]}")
if [[ ${2-} != --inside ]]; then
  # Building `base` needs the network.
  "$berth" prepare >/dev/null
  exec unshare --net "$0" "$berth" --inside "${@:2}"
fi
cd "$(dirname "$0")/.."
export PATH=$PWD/target/venv/bin:$PATH PYTHONPATH=$PWD/tests/openapi PYTHONDONTWRITEBYTECODE=1
export no_proxy='*'
# shellcheck source=infra/test-server.sh
source infra/test-server.sh

settings=$PWD/tests/openapi/schemathesis.toml
scratch=$(mktemp -d)
clean_up() {
  (($? == 0)) || grep -E 'ERROR|panicked' "$scratch/log" | tail -n 50 || true
  "$berth" down --data-dir "$scratch/data" >/dev/null
  rm -rf "$scratch"
}
trap clean_up EXIT

ip link set lo up
# Generated sizes and counts must not fill the machine.
printf '[host]\nmax_sandboxes = 4\nmemory_mib = 4096\n[scheduler]\npool_target = 0\n' >"$scratch/config.toml"
"$berth" up --data-dir "$scratch/data" --config "$scratch/config.toml" &>"$scratch/log" &
variables=$(await_variables $! "$berth" env --data-dir "$scratch/data")
eval "$variables"

cd "$scratch"
schemathesis --config-file "$settings" run "$BERTH_URL/berth/v1/openapi.json" \
  --seed "${SEED:-1}" --max-examples "${EXAMPLES:-25}" "${@:3}"
