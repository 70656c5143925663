#!/usr/bin/env bash
# Installs `firecracker` and `jailer` from Firecracker's official release, if its checksum is right.
set -euo pipefail

readonly KNOWN_RELEASE=1.16.1
readonly KNOWN_SHA256=382a02a869e4d6d5cb14c40577f9545e8458021ea8b0b2d3fc10ec14d9c242e6
readonly OLDEST_RELEASE=1.15.0
readonly PROGRAMS=(firecracker jailer)

usage() {
  cat <<TEXT
usage: ${0##*/} [--release X.Y.Z --sha256 CHECKSUM] [--from URL] [--into FOLDER]

  --release  default $KNOWN_RELEASE, whose checksum is built in
  --sha256   of firecracker-vX.Y.Z-x86_64.tgz, from the release's page
  --from     a mirror that has vX.Y.Z/firecracker-vX.Y.Z-x86_64.tgz; file:// works too
  --into     default /usr/local/bin
TEXT
}

fail() {
  echo "${0##*/}: $*" >&2
  exit 1
}

release=$KNOWN_RELEASE
sha256=
from=https://github.com/firecracker-microvm/firecracker/releases/download
into=/usr/local/bin
while (($#)); do
  case $1 in
    --release) release=${2:?$1 needs a value} ;;
    --sha256) sha256=${2:?$1 needs a value} ;;
    --from) from=${2:?$1 needs a value} ;;
    --into) into=${2:?$1 needs a value} ;;
    -h | --help) usage && exit ;;
    *) fail "unknown option $1; see --help" ;;
  esac
  shift 2
done

release=${release#v}
[[ $(uname -m) == x86_64 ]] || fail "Berth runs Firecracker only on x86-64"
[[ $release =~ ^[0-9]+\.[0-9]+\.[0-9]+$ ]] || fail "the release must look like $KNOWN_RELEASE"
printf '%s\n' "$OLDEST_RELEASE" "$release" | sort --version-sort --check=quiet ||
  fail "Berth needs Firecracker $OLDEST_RELEASE or later"
if [[ -z $sha256 ]]; then
  # One fetched from beside the archive would prove nothing about the archive.
  [[ $release == "$KNOWN_RELEASE" ]] || fail "give the checksum of release $release with --sha256"
  sha256=$KNOWN_SHA256
fi
[[ $sha256 =~ ^[0-9a-fA-F]{64}$ ]] || fail "--sha256 takes 64 hexadecimal digits"
{ mkdir -p "$into" && [[ -w $into ]]; } || fail "cannot write to $into; run this as root"

# On the same filesystem, so that each program is replaced all at once.
scratch=$(mktemp -d "$into/.firecracker.XXXXXX")
trap 'rm -rf "$scratch"' EXIT
suffix=v$release-x86_64
url=${from%/}/v$release/firecracker-$suffix.tgz
curl -fsSL --max-time 600 --output "$scratch/release.tgz" "$url" || fail "cannot download the release"
found=$(sha256sum <"$scratch/release.tgz" | cut -d ' ' -f 1)
[[ $found == "${sha256,,}" ]] || fail "the checksum is $found, not $sha256; nothing was installed"

for program in "${PROGRAMS[@]}"; do
  tar -xzOf "$scratch/release.tgz" "release-$suffix/$program-$suffix" >"$scratch/$program" ||
    fail "the release has no $program; nothing was installed"
  chmod 755 "$scratch/$program"
done
for program in "${PROGRAMS[@]}"; do
  mv -f "$scratch/$program" "$into/$program"
done
echo "Installed Firecracker $release in $into. Next, as root: berth doctor && berth prepare"
