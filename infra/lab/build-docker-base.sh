#!/usr/bin/env bash
# Makes, in the folder $1, a copy of `base` in which the `docker` template's packages are installed.
#
# The lab has no network, and would need an hour to unpack them. The copy has no package sources,
# so there the template's own step runs again and finds nothing left to do.
set -euo pipefail

into=$1 root=$1/root
recipe=$(realpath "$(dirname "$0")/../../templates/docker")
mkdir "$into"/{image,changes,root}

install_and_pack() {
  mount -t erofs -o loop,ro "$BASE_IMAGE/root.erofs" "$into/image"
  mount -t tmpfs none "$into/changes"
  mkdir "$into"/changes/{upper,work}
  mount -t overlay none "$root" \
    -o "lowerdir=$into/image,upperdir=$into/changes/upper,workdir=$into/changes/work"
  mount --bind /dev "$root/dev"
  cp /etc/resolv.conf /etc/hosts "$root/etc/"
  install -m 700 "$recipe/install.sh" "$root/install.sh"
  chroot "$root" /install.sh >&2
  umount "$root/dev"
  rm -rf "$root"/{install.sh,etc/resolv.conf,etc/hosts,etc/apt/sources.list} \
    "$root"/etc/apt/sources.list.d/* "$root"/var/lib/apt/lists/*
  mkfs.erofs --quiet -Enoinline_data -x-1 "$into/root.erofs" "$root"
}

export into root recipe
export -f install_and_pack
unshare --mount bash -euo pipefail -c install_and_pack
rmdir "$into"/{image,changes,root}
chmod 444 "$into/root.erofs"
# The digest only tells one image from another.
jq --arg digest "$(cat "$BASE_IMAGE/image.json" "$recipe/install.sh" | sha256sum | cut -c 1-64)" \
  '.digest = $digest' "$BASE_IMAGE/image.json" >"$into/image.json"
