# shellcheck shell=bash
# Sourced, from the project's root, by the scripts that test a running server.

readonly PATIENCE_SECONDS=600

# await_variables PID COMMAND...: prints what COMMAND, a `berth env`, prints once the server is ready.
await_variables() {
  until "${@:2}" 2>/dev/null; do
    [[ -d /proc/$1 ]] || return 1
    sleep 0.2
  done
}

# eventually WHAT COMMAND...
eventually() {
  local deadline=$((SECONDS + PATIENCE_SECONDS))
  until "${@:2}" &>/dev/null; do
    ((SECONDS < deadline)) || { echo "gave up waiting for $1" >&2 && return 1; }
    sleep 1
  done
}

# prints TEXT COMMAND...
prints() {
  [[ $("${@:2}") == *"$1"* ]]
}

# prepared_base BERTH: prints the folder of the `base` image, which it builds if need be.
prepared_base() {
  "$1" prepare --json | python3 -c 'import json, sys; print(json.load(sys.stdin)["base_image"])'
}

# Needs the packages that `make python-packages` installs.
run_main_job() {
  # Without these the SDK would call E2B's own service.
  [[ $E2B_API_URL == http://127.0.0.1:* && $E2B_SANDBOX_URL == "$E2B_API_URL" ]]
  local printed
  printed=$(target/venv/bin/python examples/main_job.py)
  echo "$printed"
  [[ $printed == *'Ran 2 tests'*OK ]]
}
