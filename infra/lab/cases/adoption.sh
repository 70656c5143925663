# shellcheck shell=bash
# A process in a VM goes on counting after the host agent is killed and started again.

server_up
eventually "a full pool" pool_is_full
sandbox=$(berth create --timeout 1h)
# shellcheck disable=SC2016 # The guest's shell expands these.
counter=$(berth exec "$sandbox" -d -- bash -c \
  'while sleep 1; do echo $$ $((n += 1)) >>count; done')
has_counted_past() {
  read -r process count < <(in_sandbox "$sandbox" 'tail -n 1 count 2>/dev/null || echo 0 0')
  ((count > $1))
}
eventually "the first count" has_counted_past 0

kill -KILL "$(server_pid)"
eventually "the server's end" server_is_gone
server_up

eventually "an answer" has_counted_past 0
eventually "a higher count" has_counted_past "$count"
expect "the process that counts" "$counter" "$process"
berth rm "$sandbox"
