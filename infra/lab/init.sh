#!/bin/bash
# PID 1 in the lab: sets the machine up, runs the cases, and reports on the second serial port.
set -eu
export PATH=/usr/sbin:/usr/bin:/sbin:/bin HOME=/root LANG=C.UTF-8
# The kernel's farewell would otherwise follow the result.
trap 'echo 0 >/proc/sys/kernel/printk; busybox reboot -f' EXIT
stty -onlcr

busybox mount -t proc none /proc
busybox mount -t sysfs none /sys
busybox mount -t cgroup2 -o favordynmods none /sys/fs/cgroup
busybox mount -t tmpfs -o mode=755 none /run
mkdir /dev/pts /dev/shm
busybox mount -t devpts none /dev/pts
busybox mount -t tmpfs none /dev/shm
ln -s /proc/self/fd /dev/fd
ln -s /proc/self/fd/0 /dev/stdin
ln -s /proc/self/fd/1 /dev/stdout
ln -s /proc/self/fd/2 /dev/stderr
ln -s /lab/lib/modules /lib/modules
modprobe kvm halt_poll_ns=0
modprobe --all kvm-amd loop tun
hostname lab
ip link set lo up

# Links keep Berth's images on the filesystem of its jails, which then need no copies.
link_missing() {
  local entry
  for entry in "$1$2"/*; do
    entry=${entry#"$1"}
    if [[ -d $entry ]]; then link_missing "$1" "$entry"; else ln -sf "$1$entry" "$entry"; fi
  done
}
shopt -s dotglob nullglob
link_missing /lab/files ''
link_missing /lab/run/files ''
mkdir -m 1777 /lab/tmp
rm -r /var/tmp
ln -s /lab/tmp /var/tmp

# shellcheck source=/dev/null
source /lab/run/settings
status=0
# Emulation twice over is slow, so waits are longer and guests skip their costliest defences.
export WAIT_SECONDS=120 KERNEL_ARGUMENTS='mitigations=off init_on_alloc=0'
export TMPDIR=/lab/tmp PYTHON=python3 PYTHONPATH=/opt/python
setsid --wait "${project:?}/infra/lab/run-cases.sh" </dev/null || status=$?
echo "$status" >/dev/ttyS1
