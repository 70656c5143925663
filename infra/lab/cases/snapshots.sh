# shellcheck shell=bash
# A process's memory lasts through a fork, a pause, a restart and the loss of the local cache, and a
# sandbox whose memory is lost boots on its files.

server_up
sandbox=$(berth create --timeout 2h --memory 256M)
# shellcheck disable=SC2016 # The guest's shell expands these.
berth exec "$sandbox" -d -- bash -c \
  'mkfifo ask answer; while read -r <ask; do echo $((n += 1)) >answer; done' >/dev/null
count() {
  in_sandbox "$1" 'until [ -p answer ]; do sleep 0.1; done; echo >ask; cat answer'
}
expect "the first count" 1 "$(count "$sandbox")"
berth exec "$sandbox" --user root -- sh -c 'echo kept >/kept; rm /usr/bin/tac'

fork=$(berth fork "$sandbox" --timeout 2h)
expect "the fork's count" 2 "$(count "$fork")"
expect "the source's count" 2 "$(count "$sandbox")"
random='head -c 16 /dev/urandom | base64'
[[ $(in_sandbox "$fork" "$random") != "$(in_sandbox "$sandbox" "$random")" ]] ||
  fail "the fork shares its source's random state"
berth rm "$fork"

berth stop "$sandbox"
kill -TERM "$(server_pid)"
eventually "the server's end" server_is_gone
rm -r "$BERTH_DATA_DIR/host/snapshot-cache"
server_up
before=$(date +%s)
berth start "$sandbox" --timeout 2h
(($(in_sandbox "$sandbox" 'date +%s') >= before - 1)) || fail "the guest's clock stood still"
expect "the count after a restart" 3 "$(count "$sandbox")"

berth stop "$sandbox"
berth start "$sandbox" --files-only
expect "files after a boot" kept "$(in_sandbox "$sandbox" 'test ! -e /usr/bin/tac && cat /kept')"
berth rm "$sandbox"
