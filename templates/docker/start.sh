#!/bin/bash
# Gives the Docker daemon the modules and folders that it needs, and keeps it running. Needs root.
set -eu
# Without /usr/local, to which every user may write.
export PATH=/opt/berth/docker/bin:/usr/sbin:/usr/bin:/sbin:/bin
modules=/run/berth/modules
disk=/run/berth/private/disk
# The socket gives root, so it lies in the folder that is closed while policy denies root.
socket=/run/berth/privileged/docker.sock
containerd=/run/containerd/containerd.sock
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

# Returns when either ends. Left to start containerd itself, dockerd would give it only 15 s.
run_daemons() {
  rm -f $containerd
  containerd --config /opt/berth/docker/containerd.toml &
  local daemons=("$!")
  while [ ! -S $containerd ] && kill -0 "$!"; do sleep 0.2; done
  dockerd --host unix://$socket --containerd $containerd --pidfile /run/docker/docker.pid &
  daemons+=("$!")
  wait -n "${daemons[@]}"
  kill "${daemons[@]}" 2>/dev/null
  wait
}

((EUID == 0)) || fail "the Docker daemon must be started as root"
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
while ((early_ends < 3)); do
  SECONDS=0
  run_daemons &>$log 9>&- || true
  tail -n 20 $log >&2
  early_ends=$((SECONDS < 60 ? early_ends + 1 : 0))
  sleep 1
done
fail "the Docker daemon keeps ending; see $log"
