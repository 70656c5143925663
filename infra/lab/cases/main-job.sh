# shellcheck shell=bash
# The README's example, through E2B's own package, on a VM that was waiting in the pool.

server_up
grep --quiet '^Isolation: firecracker' "$SERVER_LOG" || fail "the isolation was not announced"
eventually "a full pool" pool_is_full
made_ahead=$(vm_pids)

output=$("$PYTHON" examples/main_job.py)
echo "$output"
expect "the tests' verdict" OK "$(tail -n 1 <<<"$output")"
eventually "the end of a VM that was made ahead" have_ended 1 "$made_ahead"
