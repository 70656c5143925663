# shellcheck shell=bash
# A guest kernel that panics ends the calls that wait on it, and the log says why.

server_up
eventually "a full pool" pool_is_full
sandbox=$(berth create --timeout 1h)
berth exec "$sandbox" -n -- sh -c 'echo waiting; exec sleep 3600' >"$SCRATCH/waiting" 2>&1 &
waiting=$!
eventually "the first command" grep --quiet waiting "$SCRATCH/waiting"

expect_failure "its kernel stopped or crashed" \
  berth exec "$sandbox" -n -u root -- sh -c 'echo c >/proc/sysrq-trigger'
status=0
wait "$waiting" || status=$?
expect "the waiting command's status" 125 "$status"
eventually "the cause in the log" grep --quiet "Kernel panic" "$SERVER_LOG"

is_unlisted() {
  [[ $(berth ls --json) != *"$sandbox"* ]]
}
eventually "the sandbox to leave the list" is_unlisted
