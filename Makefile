BIN := .venv/bin
# Run the tests in two processes. tests/conftest.py decides which tests go together.
IN_TWO := --numprocesses 2 --dist loadgroup --no-loadscope-reorder

.PHONY: demo install harbor upstream test check test-slow test-kvm bench lint linux system system-test

demo: system .venv/.installed
	$(BIN)/vmsweep demo

# This installs no system package, so it also serves a Mac, which sends its sweeps to a cluster.
install: .venv/.installed

# Both extras need Python 3.12, which Debian 12 lacks.
harbor upstream:
	@scripts/make-venv.sh 12 $(PYTHON)
	@$(MAKE) --no-print-directory install
	$(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt -e '.[$@]'

test: system-test .venv/.installed
	$(BIN)/pytest $(IN_TWO) -m "not slow"

# Run only the quick tests, which need no QEMU, Ray or browser.
check: linux .venv/.installed
	$(BIN)/pytest -q $(IN_TWO) -m "not (vm or ray or browser or slow)"

test-slow: system-test .venv/.installed
	$(BIN)/pytest -m "slow and not kvm"

# Test the KVM probe, a snapshot, a restore, a command, freed memory and a pause under KVM, inside an emulated outer VM.
test-kvm: system-test .venv/.installed
	$(BIN)/pytest -s -m kvm

# Run this as root, because the sandbox benchmark starts a native Docker Engine to compare with.
bench: system-test .venv/.installed
	$(BIN)/python -m benchmarks.sandbox
	$(BIN)/python -m benchmarks.density
	$(BIN)/python -m benchmarks.startup
	$(BIN)/python -m benchmarks.agents
	$(BIN)/python -m benchmarks.grading
	$(BIN)/python -m benchmarks.forgery
	$(BIN)/python -m benchmarks.sweeps
	$(BIN)/python -m benchmarks.replay
	$(BIN)/python -m benchmarks.simulation
	$(BIN)/python -m benchmarks.reports
	$(BIN)/python -m benchmarks.coverage

lint: .venv/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

linux:
	@[ "$$(uname -s)" = Linux ] || { echo "The tests need Linux. On this machine, 'make install' and 'make lint' work." >&2; exit 2; }

system:
	@vmsweep/cluster/install-system.sh

system-test:
	@vmsweep/cluster/install-system.sh strace iproute2 docker-registry busybox-static skopeo openssh-server openssh-client python3-boto3 sudo chromium

.venv/.installed: pyproject.toml constraints.txt
	@scripts/make-venv.sh 11 $(PYTHON)
	@echo "Installing vmsweep and its Python packages, which takes a few minutes"
	@$(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt -e '.[dev]'
	@touch $@
