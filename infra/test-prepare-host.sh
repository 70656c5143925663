#!/usr/bin/env bash
# Runs prepare-host.sh against a mock of Firecracker's releases on loopback.
set -euo pipefail
cd "$(dirname "$0")"

scratch=$(mktemp -d)
into="$scratch/local bin"
mkdir "$scratch/site"
exec {server_output}< <(exec python3 -u -m http.server --bind 127.0.0.1 -d "$scratch/site" 0 2>/dev/null)
server=$!
trap 'kill "$server"; rm -rf "$scratch"' EXIT
read -r -u "$server_output" _ _ _ _ _ port _

# publish RELEASE PROGRAM...: prints the archive's checksum.
publish() {
  local suffix=v$1-x86_64 program
  mkdir "$scratch/site/v$1" "$scratch/release-$suffix"
  for program in "${@:2}"; do
    echo "$program $1" >"$scratch/release-$suffix/$program-$suffix"
  done
  tar -czf - -C "$scratch" "release-$suffix" | tee "$scratch/site/v$1/firecracker-$suffix.tgz" |
    sha256sum | cut -d ' ' -f 1
}

prepare() {
  no_proxy=127.0.0.1 ./prepare-host.sh --from "http://127.0.0.1:$port" --into "$into" "$@"
}

# Checks that just the two programs of release 1.17.0 are installed.
is_installed() {
  [[ $(ls -A "$into") == $'firecracker\njailer' && -x $into/firecracker && -x $into/jailer ]]
  [[ $(cat "$into"/*) == $'firecracker 1.17.0\njailer 1.17.0' ]]
}

# refuses CAUSE OPTION...
refuses() {
  local said
  if said=$(prepare "${@:2}" 2>&1) || [[ $said != *"$1"* ]]; then
    echo "expected a refusal with '$1', and got: $said" >&2
    exit 1
  fi
  is_installed
}

good=$(publish 1.17.0 firecracker jailer)
partial=$(publish 1.18.0 firecracker)
publish 1.16.1 firecracker jailer >/dev/null

prepare --release v1.17.0 --sha256 "${good^^}" >/dev/null
is_installed
refuses 'the checksum is'
refuses 'the checksum is' --release 1.18.0 --sha256 "$good"
refuses 'has no jailer' --release 1.18.0 --sha256 "$partial"
refuses 'give the checksum' --release 1.18.0
refuses 'cannot download' --release 1.19.0 --sha256 "$good"
refuses 'or later' --release 1.9.0 --sha256 "$good"
refuses '64 hexadecimal' --sha256 abc
echo "prepare-host: ok"
