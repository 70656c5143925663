# shellcheck shell=bash
# Under the default policy pip, npm and apt install from a registry, and another host gets a 403.

"$PYTHON" infra/lab/registry.py "$SCRATCH/registry" "$REGISTRY_ADDRESS" "$REGISTRY" &>/dev/null &
# shellcheck disable=SC2064 # It is this process that must end.
trap "kill $!" EXIT
eventually "the registry" curl --silent --fail --output /dev/null "http://$REGISTRY_ADDRESS/Packages"
server_up
eventually "a full pool" pool_is_full
sandbox=$(berth create --timeout 1h)

refusal=$(in_sandbox "$sandbox" 'curl -sS -w "%{http_code}" https://unlisted.example.test/')
[[ $refusal == *unlisted.example.test*allow*403 ]] || fail "the refusal explains nothing: $refusal"

sources="-o Dir::Etc::SourceList=/tmp/lab.list -o Dir::Etc::SourceParts=-"
expect apt "from apt" "$(in_sandbox "$sandbox" "
  echo 'deb [trusted=yes] http://$REGISTRY ./' >/tmp/lab.list &&
  sudo apt-get -qq $sources update >&2 && sudo apt-get -qq $sources install demo >&2 &&
  cat /usr/share/demo/origin")"
expect pip "from pip" "$(in_sandbox "$sandbox" "
  PIP_CONFIG_FILE=/dev/null pip install --break-system-packages --quiet \
    --disable-pip-version-check --index-url http://$REGISTRY/simple --trusted-host $REGISTRY demo &&
  python3 -m demo")"
expect npm "from npm" "$(in_sandbox "$sandbox" "
  npm install --silent --no-audit --registry http://$REGISTRY/npm demo && cat node_modules/demo/origin")"
berth rm "$sandbox"
