#!/usr/bin/env bash
# Runs E2B's packages against a server with TLS and a domain, given only E2B_DOMAIN, a key and a root
# certificate. It all happens in network and mount namespaces of its own, where every name is
# 127.0.0.1. infra/test-clients.sh installs the packages and builds `base`, and then calls this as root.
#
#   infra/test-ingress.sh PATH_TO_BERTH
set -euo pipefail

berth=$(realpath "${1:?usage: infra/test-ingress.sh PATH_TO_BERTH}")
if [[ ${2-} != --inside ]]; then
  exec unshare --net --mount "$0" "$berth" --inside
fi
cd "$(dirname "$0")/.."
export PATH=$PWD/target/venv/bin:$PWD/target/node/bin:$PATH PYTHONDONTWRITEBYTECODE=1
# shellcheck source=infra/test-server.sh
source infra/test-server.sh

readonly DOMAIN=berth.test
scratch=$(mktemp -d)
clean_up() {
  (($? == 0)) || tail -n 50 "$scratch/log"
  "$berth" down --data-dir "$scratch/data" >/dev/null
  kill "$name_server"
  rm -rf "$scratch"
}

ip link set lo up
echo 'nameserver 127.0.0.1' >"$scratch/resolv.conf"
echo 'hosts: files dns' | cat - <(grep -v '^hosts:' /etc/nsswitch.conf) >"$scratch/nsswitch.conf"
mount --bind "$scratch/resolv.conf" /etc/resolv.conf
mount --bind "$scratch/nsswitch.conf" /etc/nsswitch.conf
python tests/ingress/name_server.py &
name_server=$!
trap clean_up EXIT

# certify NAME OPENSSL_OPTIONS...
certify() {
  openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -days 2 -subj "/CN=$1" \
    -keyout "$scratch/$1.key" -out "$scratch/$1.pem" "${@:2}" 2>>"$scratch/log"
}
certify root -addext keyUsage=keyCertSign
for name in served renewed; do
  certify "$name" -CA "$scratch/root.pem" -CAkey "$scratch/root.key" \
    -addext "subjectAltName=DNS:*.$DOMAIN" -addext basicConstraints=CA:FALSE
done
cat >"$scratch/config.toml" <<TOML
[api]
listen = "127.0.0.1:443"
sandbox_domain = "$DOMAIN"
tls_certificate = "served.pem"
tls_key = "served.key"
TOML

"$berth" up --data-dir "$scratch/data" --config "$scratch/config.toml" &>"$scratch/log" &
variables=$(await_variables $! "$berth" env --data-dir "$scratch/data")
eval "$variables"
[[ $BERTH_URL == "https://api.$DOMAIN" && -z $E2B_SANDBOX_URL ]]

client() {
  env -i PATH="$PATH" PYTHONDONTWRITEBYTECODE=1 PYTHONPATH=tests/python BERTH_BIN="$berth" \
    E2B_DOMAIN="$E2B_DOMAIN" E2B_API_KEY="$E2B_API_KEY" \
    SSL_CERT_FILE="$scratch/root.pem" NODE_EXTRA_CA_CERTS="$scratch/root.pem" "$@"
}
client node --test tests/node/build/sdk.test.js
client pytest -p no:cacheprovider --timeout 600 tests/ingress
