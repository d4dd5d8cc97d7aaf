TOOLS := $(CURDIR)/.tools
FRAMEWORKS := $(CURDIR)/.frameworks
VENV := $(CURDIR)/target/venv
KUBERNETES := $(CURDIR)/.kubernetes
WHEELS := target/wheels
DIST := target/dist
INSTALL_WHEEL := -m pip install --quiet --root-user-action ignore --force-reinstall $(WHEELS)/*.whl
# rdma-sys, which our verbs declarations are checked against, does not build with 16 or later.
LIBCLANG_14 ?= /usr/lib/llvm-14/lib
MOONCAKE_VERSION := 0.3.13.post1
MOONCAKE := target/mooncake/.installed-$(MOONCAKE_VERSION)
RUNAI_VERSION := 0.18.0
RUNAI := target/runai/.installed-s3-$(RUNAI_VERSION)
export PATH := $(TOOLS)/bin:$(PATH):/usr/sbin:/sbin

# With AS_TESTED, packages hold the tests' own build in place of a release build.
ifdef AS_TESTED
export CARGO := $(CURDIR)/tools/cargo-as-tested.sh
BUILT := target/debug
else
CARGO := cargo
BUILT := target/release
endif

# The tests make mount namespaces and loop devices. Only they run as root, not the build.
ifneq ($(shell id -u),0)
AS_ROOT := sudo --preserve-env env "PATH=$(PATH)" PYTHONDONTWRITEBYTECODE=1
RUNNER := --config 'target."cfg(unix)".runner = ["sudo", "--preserve-env", "env", "PATH=$(PATH)"]'
endif
PACKAGING_TESTS := $(AS_ROOT) python -m pytest --quiet -p no:cacheprovider \
	-W "ignore:Unknown config option"

.PHONY: test test-frameworks lint package frameworks-package wheel frameworks c-library ubs-io tools
.PHONY: test-compile-caches
.PHONY: test-ceph test-old-kernel test-kubernetes test-packaging release-check check-aarch64 soak dist deb rpm
.PHONY: bench bench-load bench-kv bench-devices bench-writes bench-pool bench-frameworks bench-tensors bench-gpu
.PHONY: bench-simulation bench-cores bench-links bench-restarts bench-scale bench-vllm test-rust test-python

test: test-rust $(if $(ONLY),,test-python)

# The tests mostly wait, so more of them run at once than there are cores. They send signals that
# `nohup` or a script's `&` would have their children ignore.
test-rust: $(if $(ONLY),tools,lint)
	cargo build --locked --workspace --all-targets
	tools/with-failures-last.sh env --default-signal \
		cargo test --locked --workspace --no-fail-fast $(RUNNER) -- --test-threads 4 $(ONLY)

test-python: package
	env --default-signal $(VENV)/bin/python -m pytest --quiet
	$(AS_ROOT) $(VENV)/bin/python -m tests.soak --seconds 40

test-ceph: tools
	@command -v radosgw ceph-mon ceph-osd >/dev/null || \
		{ echo "Install Ceph first: apt-get install radosgw ceph-mon ceph-osd" >&2; exit 1; }
	cargo test --locked --workspace $(RUNNER) -- --ignored on_ceph

# Debian 12's own kernel cannot send FUSE requests again.
test-old-kernel: tools
	cargo test --locked --workspace $(RUNNER) -- --ignored linux_6_1

soak: package
	TIERIO_FSX_OPERATIONS=100000 $(MAKE) test ONLY=fsx
	TIERIO_RESTART_ROUNDS=200 $(MAKE) test ONLY=restarts::storm
	TIERIO_RESTART_ROUNDS=200 $(MAKE) test-frameworks ONLY=crashes_and_upgrades
	TIERIO_FUZZ_SESSIONS=20000 $(MAKE) test ONLY=tenants::fuzz
	TIERIO_HISTORIES=20 cargo test --locked --release -p tierio-replication nothing_that
	TIERIO_MEMBERS=1000 cargo test --locked --release -p tierio-replication among_many
	$(AS_ROOT) $(VENV)/bin/python -m tests.soak $(SOAK)

test-packaging: dist
	$(PACKAGING_TESTS) tests/packaging $(if $(ONLY),-k "$(ONLY)")

test-kubernetes: wheel
	tools/install-kubernetes.sh "$(KUBERNETES)/tools"
	$(PACKAGING_TESTS) tests/packaging/kubernetes_check.py

# Builds the last commit twice over, as users of cargo and of pip do.
release-check: tools
	$(PACKAGING_TESTS) tests/packaging/release_check.py

check-aarch64:
	tools/check-aarch64.sh "$(CURDIR)/target/aarch64-toolchain"

# The frameworks come without bytecode, so what one process compiles is kept for the next.
test-frameworks: frameworks-package ubs-io
	PYTHONDONTWRITEBYTECODE= $(AS_ROOT) tools/test-frameworks.sh "$(FRAMEWORKS)" "$(ONLY)"

# It compiles for minutes.
test-compile-caches: frameworks-package
	cd tests/frameworks && $(AS_ROOT) env PYTHONPATH=$(FRAMEWORKS)/oldest:$(CURDIR) \
		$(FRAMEWORKS)/python/bin/python -m pytest --quiet -p no:cacheprovider --disable-warnings test_compile_caches.py

lint: tools
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets -- --deny warnings
	cargo clippy --locked -p tierio -p tierio-sdk --no-default-features -- --deny warnings
	LIBCLANG_PATH=$(LIBCLANG_14) cargo clippy --locked -p tierio-nic --features check-verbs-abi -- --deny warnings
	ruff format --check .
	ruff check .
	mypy
	shellcheck .ci/run tools/*.sh tools/soft-*/*.sh tools/rxe-vm
	shellcheck packaging/*.sh packaging/*/*.sh packaging/deb/p* packaging/fstab/*.tierio tests/packaging/*.sh
	packaging/licences.py check
	python -m benches.chart --check

bench: bench-kv bench-devices bench-writes bench-pool bench-frameworks bench-vllm bench-tensors bench-load
bench: bench-links bench-restarts bench-cores bench-simulation

bench-load: tools
	cargo build --locked --release
	$(AS_ROOT) python -m benches.load $(BENCH)

bench-kv: package
	$(VENV)/bin/python -m benches.kv $(if $(TRACE),--trace $(TRACE)) $(BENCH)

bench-devices: package
	$(AS_ROOT) $(VENV)/bin/python -m benches.devices $(if $(TRACE),--trace $(TRACE)) $(BENCH)

bench-writes: package
	$(VENV)/bin/python -m benches.writes $(BENCH)

bench-restarts: package
	$(AS_ROOT) $(VENV)/bin/python -m benches.restarts $(BENCH)

bench-scale: package
	$(AS_ROOT) $(VENV)/bin/python -m benches.scale $(BENCH)

# Later options win, so BENCH may name other parts.
bench-frameworks: frameworks-package
	PYTHONPATH=$(FRAMEWORKS)/newest $(FRAMEWORKS)/python/bin/python -m benches.frameworks \
		--parts vllm sglang lmcache-server lmcache-engine first-token $(BENCH)

# On the release that has a CPU build.
bench-vllm: frameworks-package
	$(AS_ROOT) env PYTHONPATH=$(FRAMEWORKS)/oldest:$(CURDIR) $(FRAMEWORKS)/python/bin/python \
		-m benches.frameworks --parts vllm-first-token vllm-ready compile-caches $(BENCH)

bench-gpu: package
	$(VENV)/bin/python -m benches.gpu $(BENCH)

bench-tensors: package $(RUNAI)
	PYTHONPATH=$(dir $(RUNAI)) $(VENV)/bin/python -m benches.tensors $(BENCH)

bench-links: package $(RUNAI)
	$(AS_ROOT) env PYTHONPATH=$(dir $(RUNAI)) $(VENV)/bin/python -m benches.links $(BENCH)

bench-cores: package
	$(AS_ROOT) $(VENV)/bin/python -m benches.cores $(BENCH)

bench-simulation:
	cargo test --locked --release -p tierio-replication repair_at_scale -- --ignored --nocapture

# Without its dependencies, since it uses the tools' PyTorch.
$(RUNAI): | tools
	rm -rf $(@D)
	python -m pip install --quiet --root-user-action ignore --no-deps --target $(@D) \
		runai-model-streamer==$(RUNAI_VERSION) runai-model-streamer-s3==$(RUNAI_VERSION)
	python -m pip install --quiet --root-user-action ignore --target $(@D) humanize==4.17.0 boto3==1.45.11
	touch $@

# Measuring a real fabric needs neither the peers nor root.
ifneq ($(findstring --fabric,$(BENCH)),)
bench-pool: package
	$(VENV)/bin/python -m benches.pool $(BENCH)
else
bench-pool: package $(MOONCAKE)
	cargo build --locked --release --example plain-tcp
	$(AS_ROOT) $(VENV)/bin/python -m benches.pool $(BENCH)
endif

$(MOONCAKE): | tools
	python -m venv --clear $(@D)
	$(@D)/bin/pip install --quiet mooncake-transfer-engine-non-cuda==$(MOONCAKE_VERSION)
	touch $@

# Installed as users do it, beside the tools' PyTorch.
package: wheel
	python -m venv --system-site-packages --without-pip $(VENV)
	$(VENV)/bin/python $(INSTALL_WHEEL)

frameworks-package: frameworks wheel
	$(FRAMEWORKS)/python/bin/python $(INSTALL_WHEEL)

wheel: tools
	rm -rf $(WHEELS)
	python -m pip wheel --quiet --wheel-dir $(WHEELS) .

# What others install.
dist: wheel deb rpm
	rm -f $(DIST)/*.whl
	packaging/release-wheel.sh $(WHEELS)/*.whl $(DIST)

deb rpm:
	$(CARGO) build --locked --release
	$(CARGO) build --locked --release -p tierio-c
	rm -f $(DIST)/*.$@
	packaging/$@/build.sh $(BUILT)/tierio $(DIST)

frameworks: tools
	tools/install-frameworks.sh "$(TOOLS)" "$(FRAMEWORKS)"

c-library:
	cargo build --locked --release -p tierio-c
	tools/install-library.sh target/release/libtierio.so "$(or $(LIBDIR),target/lib)"

# UBS-IO's library, for MemCache and Mooncake.
ubs-io:
	$(CARGO) build --locked --release -p tierio-ubs-io
	tools/install-library.sh $(BUILT)/libubsio_kvc.so "$(or $(LIBDIR),target/ubs-io)"

tools:
	tools/install.sh "$(TOOLS)"
