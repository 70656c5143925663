#!/bin/sh
# Installs Playwright, which includes its MCP server, code-server, and two mends for gVisor.
set -eu

gcc -shared -fPIC -O2 /opt/berth/close_range.c -o /opt/berth/close_range.so
echo /opt/berth/close_range.so > /etc/ld.so.preload
# A script from `root` takes its place.
dpkg-divert --local --rename /usr/lib/chromium/chrome_crashpad_handler

# code-server needs Node 24, and Debian has 18. This release of Playwright brings 24 along.
pip install --no-cache-dir --no-compile playwright==1.64.1
node=$(python -c 'import playwright; print(playwright.__path__[0])')/driver/node

work=$(mktemp --directory)
export npm_config_cache="$work/cache" npm_config_loglevel=error
cd "$work"
npm pack code-server@4.139.1
tar --extract --no-same-owner --file code-server-*.tgz
mv package /opt/code-server

# No install scripts: they fetch Node's headers from outside the registry. The terminal, search
# and file watcher come prebuilt.
install_dependencies() {
  npm install --omit=dev --ignore-scripts --no-audit --no-fund
}

cd /opt/code-server
ln --symbolic "$node" lib/node
install_dependencies

cd lib/vscode
ln --symbolic --force code-linux.sh bin/remote-cli/code-server
ln --symbolic --force browser-linux.sh bin/helpers/browser.sh
# Copilot and other systems' programs would more than double the size.
npm pkg delete dependencies.@github/copilot-sdk dependencies.@microsoft/mxc-sdk
install_dependencies
rm -r extensions/copilot
find node_modules/@vscode/ripgrep-universal/bin node_modules/node-pty/prebuilds \
  -mindepth 1 -maxdepth 1 ! -name "linux-$("$node" --print process.arch)" -exec rm -r {} +

# Its logger is the one part to compile. It uses only Node's stable interface, which Debian's
# older headers declare too.
(
  cd node_modules/@vscode/spdlog
  mkdir -p build
  g++ -shared -fPIC -s -DNAPI_CPP_EXCEPTIONS -DNODE_API_SWALLOW_UNTHROWABLE_EXCEPTIONS \
    -I /usr/include/node -I "$(node --print 'require("node-addon-api").include_dir')" \
    -I deps/spdlog/include src/*.cc -o build/spdlog.node
)

cd extensions
install_dependencies

rm -r "$work"
