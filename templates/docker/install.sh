#!/bin/sh
# Installs Debian's Docker, and lets the default user reach its daemon.
set -eu
export DEBIAN_FRONTEND=noninteractive

apt-get --quiet --error-on=any update
apt-get --quiet --yes --no-install-recommends install docker.io kmod
apt-get clean
usermod --append --groups docker user
