#!/usr/bin/env bash
# Installs what Berth needs to build and run on Debian or Ubuntu, and nothing that is already there.
#
#   infra/setup.sh                  what `make run` needs
#   infra/setup.sh --tests          also what `make test` needs
#   infra/setup.sh --deployment     also what the checks of the package and the Nomad jobs need
set -euo pipefail
cd "$(dirname "$0")/.."

# The oldest release whose checkpoints and networking Berth is tested with.
readonly RUNSC_RELEASE=20240729
readonly NODE_RELEASE=v22.20.0
readonly SEAWEEDFS_RELEASE=4.18
readonly NOMAD_RELEASE=1.11
# Packages that come with a system service of the same name.
readonly SERVICES=(redis-server docker-registry prometheus)

export PATH=$HOME/.cargo/bin:$PWD/target/node/bin:$PATH:/usr/sbin:/sbin
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
missing=()

fail() {
  echo "setup: $*" >&2
  exit 1
}

has() {
  command -v "$1" >/dev/null
}

as_root() {
  if ((EUID == 0)); then
    "$@"
  else
    has sudo || fail "installing needs root; run this as root, or install sudo"
    sudo "$@"
  fi
}

apt_get() {
  has apt-get || fail "this script knows only Debian and Ubuntu; install by hand: ${missing[*]}"
  as_root env DEBIAN_FRONTEND=noninteractive apt-get -q -y -o DPkg::Lock::Timeout=300 "$@"
}

refresh_package_lists() {
  # One broken third-party source should not stop us; the install fails if it matters.
  apt_get update || echo "setup: some package lists could not be refreshed" >&2
}

# need PACKAGE CHECK...: asks for PACKAGE unless CHECK succeeds.
need() {
  "${@:2}" &>/dev/null || missing+=("$1")
}

at_least() {
  [[ -n $1 && $(printf '%s\n' "$1" "$2" | sort --version-sort | head -n 1) == "$2" ]]
}

list_server_packages() {
  need build-essential has cc
  need make has make
  need curl has curl
  need ca-certificates test -s /etc/ssl/certs/ca-certificates.crt
  need postgresql compgen -G '/usr/lib/postgresql/*/bin/initdb'
  need redis-server has redis-server
  need nftables has nft
  need iproute2 has ip
  need mmdebstrap has mmdebstrap
  need debian-archive-keyring test -e /usr/share/keyrings/debian-archive-keyring.gpg
  need erofs-utils has mkfs.erofs
  need e2fsprogs has mke2fs
  need lz4 has lz4
}

list_test_packages() {
  need git has git
  need busybox-static dpkg-query --status busybox-static
  need python3-venv python3 -c 'import ensurepip'
  need shellcheck has shellcheck
  need docker-registry has docker-registry
  need prometheus has prometheus
  need systemd has systemd-analyze
  need openssl has openssl
  if grep -qx 'ID=ubuntu' /etc/os-release; then
    need chromium-browser has chromium
  else
    need chromium has chromium
  fi
}

# Berth and its tests start servers of their own, so packages that we add must not start theirs.
install_packages() {
  ((${#missing[@]})) || return 0
  echo "setup: installing ${missing[*]}"
  local no_cluster=/etc/postgresql-common/createcluster.d/berth-setup.conf no_start=/usr/sbin/policy-rc.d
  local temporary=("$no_cluster") status=0 service
  refresh_package_lists
  echo 'create_main_cluster = false' >"$scratch/no-cluster"
  as_root install -D -m 644 "$scratch/no-cluster" "$no_cluster"
  if [[ ! -e $no_start ]]; then
    # shellcheck disable=SC2016 # The script that is written expands it.
    printf '#!/bin/sh\ncase " %s " in *" ${1%%.service} "* | *" ${2%%.service} "*) exit 101 ;; esac\n' \
      "${SERVICES[*]}" >"$scratch/no-start"
    as_root install -m 755 "$scratch/no-start" "$no_start"
    temporary+=("$no_start")
  fi
  apt_get install --no-install-recommends "${missing[@]}" || status=$?
  as_root rm "${temporary[@]}"
  ((status == 0)) || fail "could not install ${missing[*]}"
  for service in "${SERVICES[@]}"; do
    if [[ " ${missing[*]} " == *" $service "* && -d /run/systemd/system ]]; then
      as_root systemctl disable --now "$service"
    fi
  done
  missing=()
}

# Newer releases of Debian and Ubuntu package it apart from Prometheus.
install_promtool() {
  need promtool has promtool
  install_packages
}

# Only for this run: it is needed for nothing but the programs that it fetches.
download_micromamba() {
  local release=https://github.com/mamba-org/micromamba-releases/releases/latest/download program
  program=micromamba-linux-$(uname -m | sed 's/x86_64/64/')
  curl -fsSL --output-dir "$scratch" --remote-name-all "$release/$program" "$release/$program.sha256"
  echo "$(cut -c 1-64 "$scratch/$program.sha256")  $scratch/$program" | sha256sum --check --quiet
  install -D -m 755 "$scratch/$program" "$scratch/bin/micromamba"
  PATH=$PATH:$scratch/bin
}

# install_from_conda_forge PROGRAM PACKAGE, for a program that is one file.
# It goes where sudo's PATH finds it, since tests run as root.
install_from_conda_forge() {
  ! has "$1" || return 0
  echo "setup: installing $1 in /usr/local/bin"
  has micromamba || download_micromamba
  micromamba create --quiet --yes --root-prefix "$scratch/mamba" --prefix "$scratch/$1" \
    --override-channels --channel conda-forge "$2"
  as_root install -m 755 "$scratch/$1/bin/$1" "/usr/local/bin/$1"
}

# Reads the first date in the text, as both gVisor's and Debian's version numbers hold one.
is_recent_runsc() {
  [[ $1 =~ 20[0-9]{6} ]] && ((BASH_REMATCH[0] >= RUNSC_RELEASE))
}

# Uses the mirror that the machine already has for Debian 12.
enable_backports() {
  # shellcheck disable=SC2016 # apt expands these fields itself.
  local sources format='$(RELEASE) $(REPO_URI)'
  sources=$(apt-get indextargets --format "$format")
  [[ $sources != *bookworm-backports* ]] || return 0
  awk '$1 == "bookworm" { print "deb", $2, "bookworm-backports main"; exit }' <<<"$sources" |
    as_root tee /etc/apt/sources.list.d/bookworm-backports.list
  refresh_package_lists
}

download_runsc() {
  local release
  release=https://storage.googleapis.com/gvisor/releases/release/$RUNSC_RELEASE/$(uname -m)
  curl -fsSL --output-dir "$scratch" --remote-name-all "$release/runsc" "$release/runsc.sha512"
  (cd "$scratch" && sha512sum --check --quiet runsc.sha512)
  as_root install -m 755 "$scratch/runsc" /usr/local/bin/runsc
}

install_runsc() {
  if has runsc && is_recent_runsc "$(runsc --version)"; then
    return
  fi
  echo "setup: installing runsc"
  refresh_package_lists
  if grep -qx 'VERSION_CODENAME=bookworm' /etc/os-release; then
    enable_backports
    apt_get install --no-install-recommends runsc/bookworm-backports
  elif is_recent_runsc "$(LC_ALL=C apt-cache policy runsc | grep Candidate:)"; then
    apt_get install --no-install-recommends runsc
  else
    download_runsc
  fi
}

install_rust() {
  local wanted
  wanted=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' Cargo.toml)
  if at_least "$(rustc --version 2>/dev/null | cut -d ' ' -f 2)" "$wanted"; then
    return
  fi
  echo "setup: installing Rust $wanted"
  if ! has rustup; then
    curl --proto '=https' -fsSL https://sh.rustup.rs | sh -s -- -y --default-toolchain "$wanted"
  else
    rustup toolchain install "$wanted"
    # For this checkout alone, so that the user's other projects keep their compiler.
    rustup override set "$wanted"
  fi
}

install_rust_linters() {
  if ! cargo fmt --version &>/dev/null || ! cargo clippy --version &>/dev/null; then
    rustup component add rustfmt clippy
  fi
}

# The console's build and E2B's package need a newer Node than Debian 12 and Ubuntu 24.04 have,
# so it goes under target/.
install_node() {
  local found least=v22.12
  found=$(node --version 2>/dev/null) || true
  [[ $found != v20.* ]] || least=v20.19
  if has npm && at_least "$found" "$least"; then
    return
  fi
  echo "setup: installing Node $NODE_RELEASE in target/node"
  local release=https://nodejs.org/dist/$NODE_RELEASE archive
  archive=node-$NODE_RELEASE-linux-$(uname -m | sed 's/x86_64/x64/; s/aarch64/arm64/').tar.gz
  curl -fsSL --output-dir "$scratch" --remote-name-all "$release/$archive" "$release/SHASUMS256.txt"
  (cd "$scratch" && sha256sum --check --quiet --ignore-missing SHASUMS256.txt)
  mkdir -p target/node
  tar -xzf "$scratch/$archive" -C target/node --strip-components 1
}

# Among them is the identity provider that the end-to-end tests sign in through.
install_test_node_packages() {
  if [[ tests/node/package-lock.json -nt tests/node/node_modules/.package-lock.json ]]; then
    (cd tests/node && npm ci --no-audit --no-fund)
  fi
}

case ${1-} in
  '') for_tests=false for_deployment=false ;;
  --tests) for_tests=true for_deployment=false ;;
  --deployment) for_tests=true for_deployment=true ;;
  *) fail "usage: infra/setup.sh [--tests | --deployment]" ;;
esac

list_server_packages
if $for_tests; then
  list_test_packages
fi
install_packages
install_runsc
install_rust
install_node
if $for_tests; then
  install_rust_linters
  install_test_node_packages
  install_promtool
  install_from_conda_forge weed "seaweedfs=$SEAWEEDFS_RELEASE"
fi
if $for_deployment; then
  install_from_conda_forge nomad "nomad=$NOMAD_RELEASE"
fi
