#!/usr/bin/env bash
# Wraps a `berth` program in a Debian package, and prints the package's path.
# It installs on the release that the program was built on, and on later ones.
#
#   infra/build-package.sh PATH_TO_BERTH FOLDER
set -euo pipefail

usage='usage: infra/build-package.sh PATH_TO_BERTH FOLDER'
berth=$(realpath "${1:?$usage}")
mkdir -p "${2:?$usage}"
folder=$(realpath "$2")
cd "$(dirname "$0")/.."
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
root=$scratch/root
umask 022

install -D -s "$berth" "$root/usr/bin/berth"
install -D infra/prepare-host.sh "$root/usr/sbin/berth-prepare-host"
install -D -m 644 -t "$root/etc/berth" infra/debian/config.toml
install -D -m 644 -t "$root/lib/systemd/system" infra/systemd/*.service
install -D -m 644 -t "$root/usr/share/berth/nomad" infra/nomad/*.hcl
install -D -m 644 -t "$root/usr/share/berth/prometheus" infra/prometheus/alerts.yml
install -D -m 644 -t "$root/usr/share/doc/berth" docs/*.md
install -m 644 LICENSE "$root/usr/share/doc/berth/copyright"
size=$(du -sk "$root" | cut -f 1)
sums=$(cd "$root" && find lib usr -type f -exec md5sum {} +)
install -D -t "$root/DEBIAN" infra/debian/{postinst,prerm}
install -m 644 infra/debian/conffiles "$root/DEBIAN"
echo "$sums" >"$root/DEBIAN/md5sums"

# dpkg-shlibdeps insists on a source package around it.
install -D /dev/null "$scratch/debian/control"
libraries=$(cd "$scratch" && dpkg-shlibdeps -O "$root/usr/bin/berth" 2>/dev/null)
# A pre-release must sort before its release.
version=$("$berth" --version | cut -d ' ' -f 2 | tr - '~')
architecture=$(dpkg --print-architecture)
sed -e "s/@VERSION@/$version/; s/@ARCHITECTURE@/$architecture/; s/@SIZE@/$size/" \
  -e "s/@LIBRARIES@/${libraries#shlibs:Depends=}/" infra/debian/control >"$root/DEBIAN/control"

package=$folder/berth_${version}_$architecture.deb
dpkg-deb --root-owner-group -Zzstd --build "$root" "$package" >/dev/null
echo "$package"
