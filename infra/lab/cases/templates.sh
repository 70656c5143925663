# shellcheck shell=bash
# A two-layer image is pulled, a step runs on it, and a sandbox is restored from the template.

mkdir -p "$SCRATCH"/image/{v2/tiny/{blobs,manifests},lower/{bin,data},upper/data}
cd "$SCRATCH/image" || exit

# publish FILE: makes it a blob, and prints its descriptor.
publish() {
  local digest
  digest=sha256:$(sha256sum "$1" | cut -d ' ' -f 1)
  cp "$1" "v2/tiny/blobs/$digest"
  jq -n --arg digest "$digest" --argjson size "$(stat -c %s "$1")" \
    '{mediaType: "application/octet-stream", $digest, $size}'
}

cp /bin/busybox lower/bin/
for tool in sh cat chmod chown mkdir id ls stat; do ln -s busybox "lower/bin/$tool"; done
touch lower/data/gone upper/data/{.wh.gone,owned}
chown 4242 upper/data/owned
tar -C lower -cf lower.tar .
tar -C upper --numeric-owner -czf upper.tgz .
echo '{"os": "linux", "architecture": "amd64", "config": {"Env": ["ORIGIN=image"]}}' >config.json
{ publish config.json && publish lower.tar && publish upper.tgz; } |
  jq -s '{schemaVersion: 2, config: .[0], layers: .[1:]}' >v2/tiny/manifests/latest
cp v2/tiny/manifests/{latest,"sha256:$(sha256sum v2/tiny/manifests/latest | cut -d ' ' -f 1)"}

# A pull only reads files, so a plain web server can stand in for the registry.
"$PYTHON" -m http.server --bind "${REGISTRY_ADDRESS%:*}" "${REGISTRY_ADDRESS#*:}" &>/dev/null &
# shellcheck disable=SC2064 # It is this process that must end.
trap "kill $!" EXIT
eventually "the registry" curl --silent --fail --output /dev/null "http://$REGISTRY_ADDRESS/v2/"
server_up

mkdir project
# shellcheck disable=SC2016 # The guest's shell expands it.
printf '%s\n' "FROM $REGISTRY:80/tiny" 'RUN echo $ORIGIN >/built' >project/Dockerfile
berth template build tiny project --cpus 1 --memory 256M
sandbox=$(berth create tiny --timeout 1h)
expect "how it started" 'firecracker restore' \
  "$(berth ls --json | jq -r --arg id "$sandbox" '.[] | select(.id == $id) | "\(.isolation) \(.started_from)"')"
# shellcheck disable=SC2016 # The guest's shell expands these.
expect "what it holds" "image user owned 4242" \
  "$(in_sandbox "$sandbox" 'echo $(cat /built) $(id -un) $(ls -A /data) $(stat -c %u /data/owned)')"
berth rm "$sandbox"
berth template rm tiny
