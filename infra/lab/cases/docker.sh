# shellcheck shell=bash
# A container runs in a sandbox of the `docker` template, and its traffic passes the gateway.

export BERTH_DATA_DIR=$SCRATCH/docker BERTH_SCHEDULER_POOL_TARGET=0
export BERTH_HOST_BASE_IMAGE=${DOCKER_BASE_IMAGE:-$BASE_IMAGE}
SCRATCH=$SCRATCH/docker-case SERVER_LOG=$SCRATCH/server.log
mkdir -p "$SCRATCH"/{site,image/bin}
cd "$SCRATCH" || exit

echo hello >site/greeting
"$PYTHON" -m http.server --directory site --bind "${REGISTRY_ADDRESS%:*}" "${REGISTRY_ADDRESS#*:}" \
  &>/dev/null &
site=$!
finish() {
  if (($?)); then
    tail -n 30 "$SERVER_LOG"
    [[ -z ${sandbox-} ]] || in_sandbox "$sandbox" 'tail -n 30 /var/log/docker.log' || true
  fi
  kill "$site"
  berth down
}
trap finish EXIT

server_up
berth template build docker
sandbox=$(berth create docker --timeout 2h)
expect "how it started" 'firecracker restore' \
  "$(berth ls --json | jq -r '.[] | "\(.isolation) \(.started_from)"')"

# The image has no certificates. It borrows curl from the sandbox, since busybox checks none.
cp /bin/busybox image/bin/
ln -s usr/lib usr/lib64 image/
echo "in the image" >image/origin
tar -C image -c . | berth exec "$sandbox" -- docker import - tiny

# shellcheck disable=SC2016 # The container's shell expands these.
script='echo pid $$; cat /origin; mount | grep -o "^overlay on / "; cat /sys/fs/cgroup/memory.max
  ip -4 -o address show eth0 | grep -o "172[.0-9]*/16"
  curl -sS -w "%{http_code}\n" "$1" --next -o /dev/null -w "%{http_code}\n" "$2"'
output=$(berth exec "$sandbox" -n -- docker run --memory 64m --volume /usr:/usr:ro tiny \
  /bin/busybox sh -c "$script" sh "http://$REGISTRY/greeting" https://unlisted.example.test/)
echo "$output"
expect "what the container saw" "pid 1 in the image overlay on / 67108864 172.17.0.2/16 hello 200 403" \
  "$(xargs <<<"$output")"

has_denial() {
  berth audit ls --sandbox "$sandbox" --json |
    jq -e 'any(.outcome == "denied" and (.detail | tostring | contains("unlisted.example.test")))'
}
eventually "the denial in the audit trail" has_denial
