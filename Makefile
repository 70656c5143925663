# Each target installs what it needs first. Steps that need root use sudo.

export PATH := $(HOME)/.cargo/bin:$(CURDIR)/target/node/bin:$(PATH)
SUDO := $(if $(filter 0,$(shell id -u)),,sudo --preserve-env)
TARGET_DIR := $(or $(CARGO_TARGET_DIR),target)
RELEASE_BUILD := $(TARGET_DIR)/release/berth
# Tests start sandboxes, so they run as root, while the build does not.
AS_ROOT := $(if $(SUDO),--config 'target."cfg(unix)".runner="$(SUDO)"')

.PHONY: run bench lab test-firecracker test lint test-rust test-clients test-infra test-fleet chaos fleet \
	test-console console-client test-agents test-templates package test-package test-nomad python-packages sqlx setup setup-tests
.NOTPARALLEL:

# Flags for `berth up` go in ARGS: make run ARGS='--listen 127.0.0.1:8080'
run: $(RELEASE_BUILD)
	exec $(SUDO) $(RELEASE_BUILD) up $(ARGS)

$(RELEASE_BUILD): setup
	cargo build --locked --release --package berth

test: lint test-rust test-clients test-infra test-console

DESKTOP_SCRIPTS = $(shell grep -rl -e '^.!/bin/' -e 'shellcheck shell' templates/desktop)

lint: setup-tests
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets -- --deny warnings
	shellcheck .ci/run $(DESKTOP_SCRIPTS) fuzz/*.sh templates/docker/*.sh templates/docker/bin/runc infra/*.sh infra/lab/*.sh infra/lab/cases/*.sh infra/debian/p* api/src/public/changes/list.sh

test-rust: setup-tests
	cargo test --locked --workspace --no-fail-fast $(AS_ROOT)

# Built as for the Rust tests, so that nothing is compiled twice.
test-clients: python-packages
	cargo test --locked --workspace --no-run
	infra/test-clients.sh $(TARGET_DIR)/debug/berth

# Also builds the built-in templates and tests them, which takes some minutes.
test-templates:
	BERTH_TEST_TEMPLATES=1 $(MAKE) test-clients

test-infra: setup-tests
	promtool check rules infra/prometheus/alerts.yml
	promtool test rules infra/prometheus/alerts.test.yml
	infra/test-units.sh
	infra/test-prepare-host.sh

# The next three take any build of the program: make test-package BERTH=target/debug/berth
BERTH := $(RELEASE_BUILD)

package: $(BERTH)
	@infra/build-package.sh $(BERTH) $(TARGET_DIR)/debian

test-package: $(BERTH) python-packages
	package=$$(infra/build-package.sh $(BERTH) $(TARGET_DIR)/debian) && $(SUDO) infra/test-package.sh "$$package"

test-nomad: $(BERTH) python-packages
	@infra/setup.sh --deployment
	$(SUDO) infra/test-nomad.sh $(BERTH)

# Two replicas and three hosts in network namespaces: moves, partitions, outages and restarts.
test-fleet: setup-tests
	cargo test --locked --workspace --test e2e $(AS_ROOT) -- --ignored fleet:: chaos::

# Mixed work on that fleet while its parts fail: make chaos ARGS='--seed 7 --rounds 50'
chaos: setup-tests
	cargo build --locked --workspace
	$(SUDO) $(TARGET_DIR)/debug/berth-test-fleet chaos $(ARGS)

# Starts that fleet and prints its export lines.
fleet: setup-tests
	cargo build --locked --workspace
	exec $(SUDO) $(TARGET_DIR)/debug/berth-test-fleet $(ARGS)

# Downloads Claude Code, and has it make a tool call against a mock model.
test-agents: setup-tests
	cargo test --locked --package berth --test e2e $(AS_ROOT) -- --ignored workplace::agents::

# Downloads the reference MCP servers for files and git, and calls them from a sandbox.
.PHONY: test-mcp
test-mcp: setup-tests
	cargo test --locked --package berth --test e2e $(AS_ROOT) -- --ignored mcp::real::

test-console: setup-tests
	cargo test --locked --workspace --no-run
	infra/test-console.sh $(TARGET_DIR)/debug/berth

# Generates the console's client after a change to the REST API.
console-client: setup-tests
	cargo test --locked --workspace --no-run
	infra/test-console.sh $(TARGET_DIR)/debug/berth --update-client

# Benchmarks and flags go in ARGS: make bench ARGS='create --samples 100'
bench: setup
	cargo build --locked --release --package berth --package berth-load-tests
	$(SUDO) $(TARGET_DIR)/release/berth-load-tests --berth $(TARGET_DIR)/release/berth \
		--json $(TARGET_DIR)/bench.json $(ARGS)

# Rewrites the table and the chart in docs/performance.md from the last `make bench`.
FIGURES := $(TARGET_DIR)/bench.json
.PHONY: bench-docs
bench-docs:
	python3 load-tests/publish.py $(FIGURES)

# Looks for leaks over the lives of many sandboxes: make soak LIFETIMES=500
LIFETIMES := 5000
.PHONY: soak
soak:
	$(MAKE) bench ARGS='soak --lifetimes $(LIFETIMES)'

# make fuzz [TARGETS='NAME…'] [FUZZ_SECONDS=30]
.PHONY: fuzz
fuzz: setup-tests
	RUSTC_WORKSPACE_WRAPPER=$(CURDIR)/fuzz/instrument.sh \
		cargo build --locked --workspace --bin berth-fuzz --features berth-fuzz/libfuzzer
	$(SUDO) fuzz/run.sh $(TARGET_DIR)/debug/berth-fuzz $(TARGETS)

# make test-openapi [SEED=1] [EXAMPLES=25]
.PHONY: test-openapi
test-openapi: python-packages
	@target/venv/bin/pip install --quiet --disable-pip-version-check --requirement tests/openapi/requirements.txt
	cargo test --locked --workspace --no-run
	$(SUDO) infra/test-openapi.sh $(TARGET_DIR)/debug/berth

# Firecracker under emulation: make lab FIRECRACKER=PATH [CASES='NAME…'] [TESTS='FILTER…']
lab: setup-tests
	@infra/lab/run.sh

# The same cases, on this machine's own KVM.
test-firecracker: setup-tests
	@infra/lab/run.sh --direct

# Refreshes .sqlx/ after a query or a migration has changed.
sqlx: setup
	infra/refresh-sqlx.sh

python-packages: setup-tests
	@test -x target/venv/bin/pip || python3 -m venv target/venv
	@target/venv/bin/pip install --quiet --disable-pip-version-check --requirement tests/python/requirements.txt

setup:
	@infra/setup.sh

setup-tests:
	@infra/setup.sh --tests
