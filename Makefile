TOOLS := $(CURDIR)/.tools
export PATH := $(TOOLS)/bin:$(PATH):/usr/sbin:/sbin

# The tests make mount namespaces and loop devices. Only they run as root, not the build.
ifneq ($(shell id -u),0)
AS_ROOT := sudo --preserve-env env "PATH=$(PATH)"
RUNNER := --config 'target."cfg(unix)".runner = ["sudo", "--preserve-env", "env", "PATH=$(PATH)"]'
endif

.PHONY: test lint bench tools

# The tests mostly wait, so more of them run at once than there are cores.
test: lint
	cargo test --locked --release --workspace --no-fail-fast $(RUNNER) -- --test-threads 4 $(ONLY)

lint: tools
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets -- --deny warnings
	ruff format --check .
	ruff check .
	mypy
	shellcheck .ci/run tools/*.sh

bench: tools
	cargo build --locked --release
	$(AS_ROOT) python benches/load.py $(BENCH)

tools:
	tools/install.sh "$(TOOLS)"
