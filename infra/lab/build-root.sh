#!/usr/bin/env bash
# Builds the lab's own root disk into the folder $1, as root.ext4 and busybox.
#
# It is the same release as this machine, so that binaries and Python packages built here run there.
set -euo pipefail

into=$1
packages=(
  busybox-static ca-certificates curl e2fsprogs erofs-utils iproute2 jq kmod nftables openssl
  postgresql procps python3 redis-server util-linux
)

root=$into/root
# shellcheck source=/dev/null
release=$(. /etc/os-release && echo "$VERSION_CODENAME")
shopt -s nullglob
sources=(/etc/apt/sources.lis[t] /etc/apt/sources.list.d/*.{list,sources})

# shellcheck disable=SC2016 # mmdebstrap gives each hook the new root as $1.
mmdebstrap --quiet --variant=essential --include="${packages[*]}" \
  --dpkgopt=force-unsafe-io --dpkgopt='path-exclude=/usr/share/doc/*' \
  --setup-hook='mkdir -p "$1/etc/postgresql-common/createcluster.d"' \
  --setup-hook='echo "create_main_cluster = false" >"$1/etc/postgresql-common/createcluster.d/lab.conf"' \
  "$release" "$root" "${sources[@]}"

/usr/bin/python3 -m venv "$into/pip"
"$into/pip/bin/pip" install --quiet --target "$root/opt/python" \
  --requirement "$(dirname "$0")/requirements.txt"

mkdir "$root/lab"
echo '127.0.0.1 localhost lab' >"$root/etc/hosts"
: >"$root/etc/resolv.conf"
cp "$root/bin/busybox" "$into/busybox"
mke2fs -q -t ext4 -O ^has_journal -d "$root" "$into/root.ext4" 4G
rm -rf --one-file-system "$root" "$into/pip"
