#!/usr/bin/env bash
# Installs the package in a clean root of this machine's release, with only the packages that it
# depends on and recommends, and runs the main job there. As root.
#
#   infra/test-package.sh PACKAGE
set -euo pipefail

package=$(realpath "${1:?usage: infra/test-package.sh PACKAGE}")
cd "$(dirname "$0")/.."
# shellcheck source=infra/test-server.sh
source infra/test-server.sh

scratch=$(mktemp -d)
root=$scratch/root
keeper=
# Runs a command in the clean root, with none of our variables.
inside() {
  nsenter --target "$keeper" --mount env -i PATH=/usr/sbin:/usr/bin "$@"
}
clean_up() {
  (($? == 0)) || tail -n 50 "$scratch/log"
  if [[ -n $keeper ]]; then
    inside berth down &>/dev/null || true
    kill "$keeper"
  fi
  rm -rf --one-file-system "$scratch"
}
trap clean_up EXIT

# shellcheck source=/dev/null
release=$(. /etc/os-release && echo "$VERSION_CODENAME")
# shellcheck disable=SC2016 # apt expands these fields itself.
apt-get indextargets --format 'deb $(REPO_URI) $(RELEASE) $(COMPONENT)' 'Created-By: Packages' |
  grep -E " $release(-[a-z]+)? " | sort -u >"$scratch/sources.list"
# Debian 12 has a runsc that is new enough only in its backports.
recommended=$(dpkg-deb --field "$package" Recommends | sed 's/ ([^)]*)//g; s/,//g')
[[ $release != bookworm ]] || recommended=${recommended/runsc/runsc/bookworm-backports}
echo "Making a clean $release root"
unshare --mount mmdebstrap --variant=apt --dpkgopt=force-unsafe-io \
  --customize-hook="upload '$package' /tmp/berth.deb" \
  --customize-hook="chroot \"\$1\" apt-get install -y --no-install-recommends /tmp/berth.deb $recommended" \
  "$release" "$root" "$scratch/sources.list" &>"$scratch/log"

# Building `base` takes minutes and is tested elsewhere, so the root shares this machine's cache.
base=$(prepared_base "$root/usr/bin/berth")
mkdir -p "$root/var/cache/berth"
# gVisor changes its own root, which the kernel refuses in a mere chroot.
# shellcheck disable=SC2016 # The inner shell expands these.
exec {entered}< <(exec unshare --mount sh -ec '
  mount --bind "$1" "$1" && cd "$1"
  for shared in dev proc sys var/cache/berth; do mount --rbind "/$shared" "$shared"; done
  mount -t tmpfs tmpfs run
  pivot_root . mnt && umount --lazy /mnt
  echo entered && exec sleep 3600' sh "$root")
read -r -u "$entered" _
keeper=$!

inside berth doctor >>"$scratch/log"
[[ $(inside stat -c '%U:%G %a' /etc/berth/config.toml) == 'root:berth 640' ]]
printf '[host]\nbase_image = "%s"\n' "$base" >>"$root/etc/berth/config.toml"
inside berth up --listen 127.0.0.1:0 &>>"$scratch/log" &
variables=$(await_variables $! inside berth env)
eval "$variables"
run_main_job

inside berth backup /var/backups/berth
inside berth restore --check /var/backups/berth
inside dpkg --remove berth >>"$scratch/log"
wait $!
[[ -s $root/var/lib/berth/master.key ]]
echo "package: ok"
