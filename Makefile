SETUP := sh testkit/src/tools/setup.sh
TARGET := $(or $(CARGO_TARGET_DIR),target)

# Most tests wait on other processes, so more of them than there are cores can run at once.
export RUST_TEST_THREADS ?= 4

.PHONY: bench demo soak test test-interop test-kubelet test-install test-upgrade test-vm test-arm test-image dist image lint build setup

# Runs the example workloads in a sandbox.
demo:
	@$(SETUP)
	cargo build --workspace --locked
	cargo run --quiet --locked --bin sandbox -- demo

test: setup build
	cargo test --workspace --locked --no-fail-fast

# Holds the EC2 simulator and the EC2 client to programs that others wrote.
test-interop: setup
	cargo test --workspace --locked --test interop -- --ignored --skip outside_crate

# Runs 1,000 generated pods, or those that SOLOPOD_SEEDS names, here and on a real kubelet. `make test` runs a few.
test-kubelet: setup build
	SOLOPOD_SEEDS=$${SOLOPOD_SEEDS:-0..1000} cargo test --workspace --locked --test e2e -- kubelet::generated --nocapture

# Runs pods in QEMU machines, with their own kernel, systemd and cloud-init.
test-vm: build
	cargo run --quiet --locked --bin sandbox -- setup --vms
	cargo test --workspace --locked --test e2e -- --ignored vms:: --test-threads 2

# Runs the agent's unit tests for Arm Linux, under qemu-user.
test-arm:
	.ci/cross-agent test

# Measures release builds, with the agent as it is shipped, beside a real kubelet. `make bench BENCH=single` runs a part.
bench:
	@$(SETUP) kubelet
	cargo build --workspace --release --locked --features testkit/bench
	mkdir -p $(TARGET)/bench
	cp $(addprefix $(TARGET)/release/,bench node-agent sandbox) "$$(.ci/build-agent)" $(TARGET)/bench
	$(TARGET)/bench/bench $(BENCH)

# Uses the last commit from a git URL: as a library of another crate, and through `cargo install`.
test-install: setup
	cargo test --workspace --locked --test interop -- --ignored outside_crate
	.ci/test-install

# Builds the last release, hands its pods over to today's build, and runs its examples against today's.
test-upgrade: setup build
	.ci/test-upgrade

# Builds this machine's release archives and their checksums in dist/.
dist:
	.ci/dist

# Builds the controller's image with buildah, with the agents for both processors.
image:
	@$(SETUP) image
	.ci/image $(or $(IMAGE),localhost/solopod/node-agent)

# Installs that image, of debug builds, on a real kubelet with the files from `node-agent init`.
test-image: setup build
	@$(SETUP) image
	cargo test --workspace --locked --test chart -- --ignored

# The fault simulation on 10,000 seeds, or on those that SOLOPOD_SEEDS names.
soak:
	SOLOPOD_SEEDS=$${SOLOPOD_SEEDS:-0..10000} cargo test --workspace --locked --release --test faults -- every_seed --nocapture

lint:
	cargo fmt --all --check
	cargo clippy --workspace --all-targets --locked --features testkit/bench -- -D warnings
	cargo clippy -p provider-core -p features --no-default-features --locked -- -D warnings
	cargo clippy -p testkit -p features --no-default-features --tests --locked -- -D warnings
	.ci/cross-agent check

build:
	cargo build --workspace --locked

setup:
	@$(SETUP) tests
