#!/usr/bin/env bash
# Builds Berth and runs the cases in cases/ against a real Firecracker: inside an emulated machine,
# or with --direct on this machine's own KVM. docs/firecracker.md lists the variables.
set -euo pipefail
cd "$(dirname "$0")/../.."

fail() {
  echo "lab: FAILED: $*" >&2
  exit 1
}

as_root() {
  if ((EUID == 0)); then "$@"; else sudo --preserve-env "$@"; fi
}

install_tools() {
  local missing=() pair source=()
  for pair in "$@"; do
    PATH=$PATH:/usr/sbin command -v "${pair%:*}" >/dev/null || missing+=("${pair#*:}")
  done
  ((${#missing[@]})) || return 0
  # QEMU's packages must all come from the same place.
  if [[ $(dpkg-query -W -f '${Version}' qemu-utils 2>/dev/null) == *~bpo12* ]]; then
    source=(--target-release bookworm-backports)
  fi
  as_root apt-get -q update || true
  as_root env DEBIAN_FRONTEND=noninteractive apt-get -q -y -o DPkg::Lock::Timeout=300 \
    install --no-install-recommends "${source[@]}" "${missing[@]}"
}

# Prints the path of the executable that the last build made for the target $1.
built() {
  jq -r --arg name "$1" 'select(.executable and .target.name == $name) | .executable' <<<"$artifacts"
}

trap 'fail "could not be set up; see above"' ERR
[[ -f ${FIRECRACKER-} && -x $FIRECRACKER ]] || fail "FIRECRACKER must be the path of the binary"
FIRECRACKER=$(realpath --no-symlinks "$FIRECRACKER")
for name in ${CASES-}; do
  [[ -f infra/lab/cases/$name.sh ]] || fail "there is no infra/lab/cases/$name.sh"
done
case ${1-} in
  '') install_tools jq:jq depmod:kmod faketime:faketime qemu-system-x86_64:qemu-system-x86 ;;
  --direct) install_tools jq:jq ;;
  *) fail "usage: infra/lab/run.sh [--direct]" ;;
esac

artifacts=$("${CARGO:-cargo}" test --locked --workspace --test conformance --test e2e --no-run \
  --message-format=json-render-diagnostics)
BERTH=$(built berth) CONFORMANCE=$(built conformance) E2E=$(built e2e)
prepared=$(as_root "$BERTH" prepare --json)
BASE_IMAGE=$(jq -r .base_image <<<"$prepared") KERNEL=$(jq -r .kernel <<<"$prepared")
export FIRECRACKER BERTH CONFORMANCE E2E BASE_IMAGE KERNEL

if [[ ${1-} == --direct ]]; then
  python3 -m venv target/lab-python
  target/lab-python/bin/pip install --quiet --requirement infra/lab/requirements.txt
  trap - ERR
  PYTHON=$PWD/target/lab-python/bin/python as_root infra/lab/run-cases.sh
else
  trap - ERR
  as_root infra/lab/boot.sh
fi
