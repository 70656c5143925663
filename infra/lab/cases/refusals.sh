# shellcheck shell=bash
# `berth doctor` accepts this host, and a demand for Firecracker that cannot be met names its cause.

berth doctor
export BERTH_DATA_DIR=$SCRATCH/refused
up=(berth up --isolation firecracker --listen 127.0.0.1:0)

BERTH_HOST_FIRECRACKER="{ binary = '/no/such/firecracker' }" \
  expect_failure "/no/such/firecracker is not installed" "${up[@]}"

# The guest finds nothing to run, so its kernel panics.
BERTH_HOST_FIRECRACKER=${BERTH_HOST_FIRECRACKER/kernel_arguments = \'/&rdinit=/missing } \
  expect_failure "a test VM did not boot: the VM ended" "${up[@]}"
expect_nothing_left
berth down
