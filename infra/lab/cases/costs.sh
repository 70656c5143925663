# shellcheck shell=bash
# With an empty pool, a create and a resume start no process, and a pause stores only changed pages.

server_up
berth pool set base 0
pool_is_empty() {
  [[ -z $(vm_pids) ]]
}
eventually "an empty pool" pool_is_empty

has_spare() {
  spares=$(pgrep --exact firecracker)
}
# expect_spare WHAT: the only VM runs in a process that was there at the last has_spare.
expect_spare() {
  grep --quiet --line-regexp "$(vm_pids)" <<<"$spares" || fail "$1 had to start Firecracker"
}
# pause: also sets `added` to the KiB that were written to the object store.
pause() {
  touch "$SCRATCH/before-pause"
  berth stop "$sandbox"
  added=$(find "$BERTH_DATA_DIR"/objects/{chunks,manifests} -type f -newer "$SCRATCH/before-pause" \
    -printf '%s\n' | jq --slurp 'add / 1024 | floor')
  eventually "the VM's end" pool_is_empty
}

eventually "a spare" has_spare
sandbox=$(berth create --timeout 2h)
expect_spare "a create"
pause
echo "the first pause stored $added KiB, with the image and the template's memory"

eventually "a spare" has_spare
berth start "$sandbox" --timeout 2h
expect_spare "a resume"
sum=$(in_sandbox "$sandbox" 'head -c 1M /dev/urandom >/dev/shm/data; md5sum /dev/shm/data')
pause
echo "a pause after 1024 KiB of random bytes were written stored $added KiB"
((added > 1024 && added < 3072)) || fail "that is not just the changed pages"

# So that the memory is put together from the store.
rm -r "$BERTH_DATA_DIR/host/snapshot-cache"
berth start "$sandbox" --timeout 2h
expect "the data" "$sum" "$(in_sandbox "$sandbox" 'md5sum /dev/shm/data')"
berth rm "$sandbox"
berth pool set base "$BERTH_SCHEDULER_POOL_TARGET"
