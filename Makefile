# Each target installs what it needs first. Steps that need root use sudo.

export PATH := $(HOME)/.cargo/bin:$(CURDIR)/target/node/bin:$(PATH)
SUDO := $(if $(filter 0,$(shell id -u)),,sudo --preserve-env)
TARGET_DIR := $(or $(CARGO_TARGET_DIR),target)
# Tests start sandboxes, so they run as root, while the build does not.
AS_ROOT := $(if $(SUDO),--config 'target."cfg(unix)".runner="$(SUDO)"')

.PHONY: run bench lab test-firecracker test lint test-rust test-clients sqlx setup setup-tests
.NOTPARALLEL:

# Flags for `berth up` go in ARGS: make run ARGS='--listen 127.0.0.1:8080'
run: setup
	cargo build --locked --release --package berth
	exec $(SUDO) $(TARGET_DIR)/release/berth up $(ARGS)

test: lint test-rust test-clients

lint: setup-tests
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets -- --deny warnings
	shellcheck .ci/run infra/*.sh infra/lab/*.sh infra/lab/cases/*.sh

test-rust: setup-tests
	cargo test --locked --workspace --no-fail-fast $(AS_ROOT)

# Built as for the Rust tests, so that nothing is compiled twice.
test-clients: setup-tests
	cargo test --locked --workspace --no-run
	infra/test-clients.sh $(TARGET_DIR)/debug/berth

# Benchmarks and flags go in ARGS: make bench ARGS='create --samples 100'
bench: setup
	cargo build --locked --release --package berth --package berth-load-tests
	$(SUDO) $(TARGET_DIR)/release/berth-load-tests --berth $(TARGET_DIR)/release/berth \
		--json $(TARGET_DIR)/bench.json $(ARGS)

# Firecracker under emulation: make lab FIRECRACKER=PATH [CASES='NAME…'] [TESTS='FILTER…']
lab: setup-tests
	@infra/lab/run.sh

# The same cases, on this machine's own KVM.
test-firecracker: setup-tests
	@infra/lab/run.sh --direct

# Refreshes .sqlx/ after a query or a migration has changed.
sqlx: setup
	infra/refresh-sqlx.sh

setup:
	@infra/setup.sh

setup-tests:
	@infra/setup.sh --tests
