#!/usr/bin/env bash
# Boots the lab, in which QEMU emulates a CPU that has AMD's virtualisation, and runs the cases there.
#
# The lab has no network device. It has three disks, and what it writes to them is thrown away: its
# own root and Berth's images, both cached, and one made for each run with the binaries and cases.
set -euo pipefail
export PATH=$PATH:/usr/sbin:/sbin
here=$(realpath "$(dirname "$0")")
project=$(realpath "$here/../..")
cache=$(dirname "$KERNEL")/lab
release=$(basename "$KERNEL"/modules/*)
root='' docker='' images=''
readonly TIME_LIMIT=6h

# cached NAME KEY COMMAND: sets NAME to a folder in the cache, which COMMAND fills the first time.
cached() {
  local folder lock
  folder=$cache/$1-$(sha256sum <<<"$2" | cut -c 1-16)
  exec {lock}>"$cache/lock"
  flock "$lock"
  if [[ ! -d $folder ]]; then
    echo "lab: making the $1 disk, once"
    mkdir -m 700 "$scratch/$1"
    "$3" "$scratch/$1"
    mv "$scratch/$1" "$folder"
  fi
  exec {lock}>&-
  printf -v "$1" %s "$folder"
}

# place SOURCE TARGET: by hard links where it can, since images are large.
place() {
  mkdir -p "$(dirname "$2")"
  cp -RLl -T "$1" "$2" 2>/dev/null || cp -RLp -T --remove-destination "$1" "$2"
}

# format FOLDER DISK SIZE
format() {
  truncate -s "$3" "$2"
  mke2fs -q -t ext4 -O ^has_journal -N 100000 -d "$1" "$2"
}

# Under files/, on this disk and the next, everything keeps the path that it has on this machine.
make_images_disk() {
  place "$KERNEL/modules" "$1/lib/modules"
  depmod --basedir "$1" "$release"
  place "$1/lib" "$scratch/tree/lib"
  place "$BASE_IMAGE" "$scratch/tree/files$BASE_IMAGE"
  place "$DOCKER_BASE_IMAGE" "$scratch/tree/files$DOCKER_BASE_IMAGE"
  place "$KERNEL" "$scratch/tree/files$KERNEL"
  mkdir "$scratch/tree/run"
  format "$scratch/tree" "$1/images.ext4" 40G
}

make_run_disk() {
  local run=$scratch/run path name
  for path in "$BERTH" "$CONFORMANCE" "$E2E" "$FIRECRACKER" "$(dirname "$FIRECRACKER")"/jailer* \
    "$project"/{examples,infra}; do
    [[ ! -e $path ]] || place "$path" "$run/files$path"
  done
  for name in CASES TESTS FIRECRACKER BERTH CONFORMANCE E2E BASE_IMAGE DOCKER_BASE_IMAGE KERNEL project; do
    printf 'export %s=%q\n' "$name" "${!name-}"
  done >"$run/settings"
  cp "$here/init.sh" "$run/init"
  format "$run" "$scratch/run.ext4" 4G
}

make_initramfs() {
  local tree=$scratch/initramfs
  mkdir -p "$tree"/{dev,new}
  cp "$root/busybox" "$tree"
  cp "$here/initramfs.sh" "$tree/init"
  modprobe --dirname "$images" --set-version "$release" --show-depends --all virtio_pci virtio_blk |
    awk '$1 == "insmod" && !seen[$2]++ { print $2 }' |
    while read -r module; do
      cp "$module" "$tree"
      basename "$module" >>"$tree/order"
    done
  (cd "$tree" && find . | ./busybox cpio -o -H newc 2>/dev/null) >"$scratch/initramfs.cpio"
}

# The lab's time runs slowly. At full speed, the timer ticks of two kernels can take all the CPU that
# QEMU gets. faketime slows QEMU's timers; the cycle counter is the host's own, so the kernel is
# told that it runs that much faster.
run_qemu() {
  local slowdown=${LAB_SLOWDOWN:-8} khz speed
  khz=$(awk -v by="$slowdown" '/^cpu MHz/ { printf "%.0f", $4 * 1000 * by; exit }' /proc/cpuinfo)
  speed=$(LC_ALL=C awk -v by="$slowdown" 'BEGIN { print 1 / by }')
  local arguments=(
    console=ttyS0 quiet loglevel=3 panic=-1 mitigations=off init_on_alloc=0
    "tsc_early_khz=$khz" tsc=reliable no_timer_check
  )
  timeout --foreground "$TIME_LIMIT" faketime -m -f "+0 x$speed" qemu-system-x86_64 \
    -nodefaults -no-reboot -display none -nic none \
    -machine q35 -accel tcg -cpu max -smp "${LAB_CPUS:-1}" -m "${LAB_MEMORY:-6G}" \
    -kernel "$KERNEL/vmlinuz" -initrd "$scratch/initramfs.cpio" \
    -append "${arguments[*]}" \
    -drive "file=$root/root.ext4,format=raw,if=virtio,snapshot=on" \
    -drive "file=$images/images.ext4,format=raw,if=virtio,snapshot=on" \
    -drive "file=$scratch/run.ext4,format=raw,if=virtio,cache=unsafe" \
    -serial stdio -serial "file:$scratch/status" </dev/null
}

mkdir -p "$cache"
scratch=$(mktemp -d "$cache/run.XXXXXX")
finish() {
  local status
  status=$(tr -dc 0-9 2>/dev/null <"$scratch/status") || true
  rm -rf --one-file-system "$scratch"
  [[ $status ]] || echo "lab: FAILED: the lab ended without a result; see above"
  exit "${status:-1}"
}
trap finish EXIT

cached root "$(cat /etc/os-release "$here"/{build-root.sh,requirements.txt})" "$here/build-root.sh"
cached docker "$(cat "$BASE_IMAGE/image.json" "$project/templates/docker/install.sh")" \
  "$here/build-docker-base.sh"
DOCKER_BASE_IMAGE=$docker
cached images "$BASE_IMAGE $DOCKER_BASE_IMAGE $KERNEL $release" make_images_disk
make_run_disk
make_initramfs
run_qemu
