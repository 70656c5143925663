# shellcheck shell=bash
# Two VMs share a volume over NFS, and keep it through a pause and a crash of the host agent.

server_up
berth volume create shared --size 32M
writer=$(berth create --timeout 1h --volume shared:/data)
reader=$(berth create --timeout 1h --volume shared:/data:ro)
in_sandbox "$writer" 'cd /data && mkdir dir && echo one >dir/note && ln dir/note link &&
  ln -s link symlink && mv dir moved && chmod 640 link && head -c 1M /dev/zero >large'
expect "the other VM's view" "one user 640 2 large link moved symlink 1048576" \
  "$(in_sandbox "$reader" 'cd /data; (cat symlink; stat -c "%U %a %h" link; ls; wc -c <large) | xargs')"
expect_failure "Read-only" in_sandbox "$reader" 'sudo mount -i -o remount,rw /data; sudo rm /data/link'

berth exec "$writer" -d -- bash -c \
  'exec 3>>/data/link; until [[ -e go ]]; do sleep 1; done; echo two >&3'
berth stop "$writer"
berth start "$writer"

kill -KILL "$(server_pid)"
eventually "the server's end" server_is_gone
server_up
eventually "an answer" in_sandbox "$writer" 'touch go'
eventually "the line in the other VM" in_sandbox "$reader" 'grep -q two /data/moved/note'

berth rm "$writer" "$reader"
berth volume rm shared
