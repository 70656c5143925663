#!/usr/bin/env bash
# Lints and runs the tests that use E2B's Python and Node packages, against a server of their own.
# Run `make python-packages` first.
#
#   infra/test-clients.sh PATH_TO_BERTH
set -euo pipefail

berth=$(realpath "${1:?usage: infra/test-clients.sh PATH_TO_BERTH}")
cd "$(dirname "$0")/.."
# shellcheck source=infra/test-server.sh
source infra/test-server.sh
venv=$PWD/target/venv
as_root=()
((EUID == 0)) || as_root=(sudo --preserve-env)
failed=()

# check FOLDER COMMAND...: goes on after a failure, so that one run shows them all.
check() {
  (cd "$1" && "${@:2}") || failed+=("${*:2}")
}

export PATH=$venv/bin:$PATH

check . ruff check
check . ruff format --check
check tests/python mypy
check templates/code-interpreter-v1 mypy
check load-tests mypy --strict publish.py src/benchmarks/command.py src/benchmarks/transfer/peer.py
check templates/docker mypy --strict trust.py
check templates/mcp-gateway mypy --strict mcp_gateway.py
check tests/node npm run lint
check tests/node npm run typecheck

scratch=$(mktemp -d)
data=$scratch/data
stop_server() {
  "${as_root[@]}" "$berth" down --data-dir "$data" >/dev/null
  "${as_root[@]}" rm -rf "$scratch"
}
trap stop_server EXIT
"${as_root[@]}" "$berth" up --data-dir "$data" --listen 127.0.0.1:0 &>"$scratch/log" &
server=$!

if ! variables=$(await_variables "$server" "${as_root[@]}" "$berth" env --data-dir "$data"); then
  cat "$scratch/log"
  exit 1
fi
eval "$variables"

check tests/node npm test
check tests/python pytest
check . "${as_root[@]}" env PATH="$PATH" infra/test-ingress.sh "$berth"

if ((${#failed[@]})); then
  echo "The end of the server's log:"
  tail -n 50 "$scratch/log"
  printf 'failed: %s\n' "${failed[@]}"
  exit 1
fi
