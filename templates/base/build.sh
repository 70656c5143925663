#!/bin/sh
# Builds the folder `root` and the list `registries.txt`. Berth runs this in a scratch folder that
# holds the recipe and what the image inherits from the host: `apt.conf` and the tree `inherited`.
# Each argument is a line of sources.list. With none, mmdebstrap uses Debian's own archive.
set -eu
umask 022
chmod -R u=rwX,go=rX inherited

# shellcheck disable=SC2016 # mmdebstrap gives each hook the new root as $1.
mmdebstrap --mode=root --variant=apt --format=directory \
  --keyring=/usr/share/keyrings/debian-archive-keyring.gpg \
  --include="$(grep -v '^#' packages.txt | paste -s -d ,)" \
  --aptopt=./apt.conf --dpkgopt=./dpkg.cfg \
  --essential-hook='chmod 644 "$1"/etc/apt/apt.conf.d/* "$1"/etc/dpkg/dpkg.cfg.d/*' \
  --customize-hook='sync-in inherited /' \
  --customize-hook='chroot "$1" sh < customize.sh' \
  --customize-hook='chroot "$1" sh < registries.sh > registries.txt' \
  bookworm root "$@"

# These are the build machine's. The guest agent writes the sandbox's own.
rm -f root/etc/hostname root/etc/resolv.conf
