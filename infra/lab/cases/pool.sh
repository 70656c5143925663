# shellcheck shell=bash
# Jail, process and network are made ahead of need, and each claim gets an identity of its own.

server_up
eventually "a full pool" pool_is_full
made_ahead=$(vm_pids)
first=$(berth create --timeout 1h)
second=$(berth create --timeout 1h)
expect "how they started" 'firecracker pool' "$(berth ls --json | jq -r '.[] | "\(.isolation) \(.started_from)"' | sort -u)"

# shellcheck disable=SC2016 # The guest's shell expands these.
identity='mkdir mine && sync && echo $(hostname) $(od -An -N16 -tx8 /dev/urandom)'
# On a shared disk, the second mkdir would fail.
first_answer=$(in_sandbox "$first" "$identity")
second_answer=$(in_sandbox "$second" "$identity")
read -r first_name first_random <<<"$first_answer"
read -r second_name second_random <<<"$second_answer"
[[ $first_name != "$second_name" ]] || fail "both are called $first_name"
[[ $first_random != "$second_random" ]] || fail "both drew $first_random"

berth rm "$first" "$second"
eventually "the end of two VMs that were made ahead" have_ended 2 "$made_ahead"
