#!/bin/sh
# Gives the Docker daemon the modules and folders that it needs, and keeps it running. Needs root.
set -eu
# Without /usr/local, to which every user may write.
export PATH=/opt/berth/docker/bin:/usr/sbin:/usr/bin:/sbin:/bin
modules=/run/berth/modules
disk=/run/berth/private/disk
# The socket gives root, so it lies in the folder that is closed while policy denies root.
socket=/run/berth/privileged/docker.sock
log=/var/log/docker.log

fail() {
  echo "$*" >&2
  exit 1
}

# bind SOURCE TARGET
bind() {
  mkdir -p "$1" "$2"
  mountpoint -q "$2" || mount --bind "$1" "$2"
}

[ "$(id -u)" = 0 ] || fail "the Docker daemon must be started as root"
[ -d $modules ] || fail "a Docker daemon runs only in a Firecracker sandbox"
exec 9>/run/berth/private/docker.lock
flock --nonblock 9 || fail "the Docker daemon is running already"

while read -r module; do
  [ -d "/sys/module/${module%.ko}" ] || insmod "$modules/$module"
done <$modules/order

# The root is an overlay, and so cannot hold the layers of another. Volumes can stay on it, where a
# boot on the sandbox's files finds them again.
bind $disk/docker /var/lib/docker
bind /var/lib/docker-volumes /var/lib/docker/volumes
bind $disk/docker-run /run/docker
bind $disk/containerd-run /run/containerd
ln -sf $socket /run/docker.sock

early_ends=0
while [ $early_ends -lt 3 ]; do
  began=$(date +%s)
  dockerd --host unix://$socket --pidfile /run/docker/docker.pid >$log 2>&1 9>&- || true
  tail -n 20 $log >&2
  if [ $(($(date +%s) - began)) -lt 60 ]; then early_ends=$((early_ends + 1)); else early_ends=0; fi
  sleep 1
done
fail "the Docker daemon keeps ending; see $log"
