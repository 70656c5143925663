# shellcheck shell=bash
# What every case starts with: Berth set to Firecracker, and the helpers below. A case runs from the
# project's root, as root, and fails at the first command that fails.

WAIT_SECONDS=${WAIT_SECONDS:-60}
SERVER_LOG=$SCRATCH/server.log

BERTH_HOST_CACHE_DIR=$(dirname "$KERNEL")
export BERTH_HOST_CACHE_DIR BERTH_HOST_BASE_IMAGE=$BASE_IMAGE
export BERTH_HOST_ISOLATION=firecracker BERTH_HOST_READY_TIMEOUT_SECONDS=$WAIT_SECONDS
export BERTH_HOST_FIRECRACKER="{ binary = '$FIRECRACKER', probe_timeout_seconds = $WAIT_SECONDS, \
api_timeout_seconds = $WAIT_SECONDS, kernel_arguments = '${KERNEL_ARGUMENTS-}' }"
export BERTH_DATA_DIR=$SCRATCH/data BERTH_SCHEDULER_POOL_TARGET=2
export BERTH_TEST_ISOLATION=firecracker BERTH_TEST_FIRECRACKER=$FIRECRACKER
export BERTH_TEST_IMAGE=$BASE_IMAGE/root.erofs BERTH_TEST_PATIENCE=$((WAIT_SECONDS / 60))
export BERTH_TEST_KERNEL_ARGUMENTS=${KERNEL_ARGUMENTS-}

# The shared server takes this name for a registry, and leads it to a mock on loopback.
REGISTRY=registry.example.test REGISTRY_ADDRESS=127.21.0.1:18080
export BERTH_CONFIG=$SCRATCH/config.toml
cat >"$BERTH_CONFIG" <<END
[egress]
registries = ["$REGISTRY"]
hosts = { "$REGISTRY:80" = "$REGISTRY_ADDRESS" }
END

berth() {
  "$BERTH" "$@"
}

fail() {
  echo "failed: $*" >&2
  exit 1
}

# expect WHAT EXPECTED ACTUAL
expect() {
  [[ $3 == "$2" ]] || fail "$1: expected '$2', got '$3'"
}

# expect_failure TEXT COMMAND...: the command must fail, and say TEXT.
expect_failure() {
  local output
  if output=$("${@:2}" 2>&1); then fail "'${*:2}' succeeded: $output"; fi
  [[ $output == *"$1"* ]] || fail "'${*:2}' did not say '$1': $output"
}

# run_tests BINARY ARGUMENT...: runs Rust tests, and fails if the filters match none.
run_tests() {
  [[ $("$@" --list) == *': test'* ]] || fail "no test matches: ${*:2}"
  "$@" --nocapture
}

# eventually WHAT COMMAND...
eventually() {
  local deadline=$((SECONDS + WAIT_SECONDS))
  until "${@:2}"; do
    ((SECONDS < deadline)) || fail "gave up waiting for $1"
    sleep 0.5
  done
}

server_pid() {
  cat "$SCRATCH/server.pid"
}

server_is_gone() {
  [[ ! -f $SCRATCH/server.pid || ! -e /proc/$(server_pid)/exe ]]
}

server_is_ready() {
  if server_is_gone; then fail "berth up ended"; fi
  [[ -f $BERTH_DATA_DIR/env ]]
}

# Starts the server that the cases share, unless it runs, and points `berth` and E2B's SDK at it.
server_up() {
  if server_is_gone; then
    rm -f "$BERTH_DATA_DIR/env"
    "$BERTH" up --isolation firecracker --listen 127.0.0.1:0 >>"$SERVER_LOG" 2>&1 &
    echo $! >"$SCRATCH/server.pid"
    disown
    eventually "berth up" server_is_ready
  fi
  eval "$(berth env)"
}

pool_is_full() {
  berth pool ls --json | jq -e 'length > 0 and all(.ready >= .target)' >/dev/null
}

# in_sandbox ID SCRIPT
in_sandbox() {
  berth exec "$1" -- sh -c "$2"
}

installation() {
  jq -r .id "$BERTH_DATA_DIR/installation.json"
}

# The process IDs of the shared installation's VMs.
vm_pids() {
  find "$BERTH_DATA_DIR" -path '*/vms/*' -name pid -exec cat {} \; -exec echo \; | sort
}

# have_ended COUNT PIDS: exactly COUNT of the VMs that vm_pids listed earlier are gone.
have_ended() {
  (($(comm -23 <(echo "$2") <(vm_pids) | wc -l) == $1))
}

expect_nothing_left() {
  local name
  name="berth-$(installation)-*"
  expect "namespaces and cgroups" "" "$(find /run/netns /sys/fs/cgroup -maxdepth 2 -name "$name")"
  expect "jails" "" "$(find "$BERTH_DATA_DIR" -path '*/vms/*')"
  expect "user IDs" "" "$(find /run/berth-vm-users -lname "$BERTH_DATA_DIR/*")"
}
