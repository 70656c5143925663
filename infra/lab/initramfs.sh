#!/busybox sh
# shellcheck shell=sh
# The lab's first process: mounts its disks, and hands over to init.sh on the last.
set -e
/busybox mount -t devtmpfs none /dev
while read -r module; do
  /busybox insmod "/$module"
done </order
/busybox mount -t ext4 /dev/vda /new
/busybox mount -t ext4 /dev/vdb /new/lab
/busybox mount -t ext4 /dev/vdc /new/lab/run
/busybox mount --move /dev /new/dev
exec /busybox switch_root /new /lab/run/init
