#!/bin/sh
# Runs inside the new image, and prints a URL for each place that its package managers fetch from.
set -eu
export HOME=/tmp

# shellcheck disable=SC2016 # apt fills in this field.
apt-get indextargets --no-release-info --format '$(REPO_URI)'

npm config get registry

# An index may serve its files from another host, and only a download shows which.
if ! pip download -vv --no-deps --no-cache-dir --no-input --retries 1 --only-binary :all: \
  --dest /tmp/download pip > /tmp/pip.log 2>&1 < /dev/null; then
  echo "W: berth: pip cannot download, so @registries may lack the host of its files" >&2
fi
sed -n 's|.*Starting new \(HTTPS\?\) connection ([0-9]*): |\1://|p' /tmp/pip.log
