PYTHON ?= python3
BIN := .venv/bin
READY := .venv/ready

.PHONY: setup run demo test lengthy-test lint format clean

setup: $(READY)

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

run: $(READY)
	$(BIN)/ckptserver --spool spool $(ARGS)

demo: $(READY)
	@$(BIN)/python examples/demo.py

fast_tests = $(1)/python -m compileall -q src && $(1)/pytest --quiet --numprocesses 3 \
	--ignore tests/system $(ARGS)

test: $(READY)
	$(call fast_tests,$(BIN))

# These would take `make test` past its three minutes.
lengthy-test: $(READY)
	$(call fast_tests,$(BIN)) -m 'lengthy and not slow'

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

format: $(READY)
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

clean:
	rm -rf .venv build dist .hypothesis .mypy_cache .pytest_cache .ruff_cache

## The fast tests on other platforms

FLOORS := build/floors
NEWEST := build/newest-python

.PHONY: floors-test newest-python-test

floors-test: $(FLOORS)/ready
	$(call fast_tests,$(FLOORS)/bin)

newest-python-test: $(NEWEST)/ready
	@$(NEWEST)/bin/python --version
	$(call fast_tests,$(NEWEST)/bin)

$(FLOORS)/ready: pyproject.toml constraints.txt tests/system/platforms/floors.py
	$(PYTHON) -m venv --clear $(@D)
	$(PYTHON) tests/system/platforms/floors.py > $(@D)/constraints.txt
	$(@D)/bin/pip install --quiet --constraint $(@D)/constraints.txt --editable '.[dev]'
	touch $@

# Needs micromamba. With no version named, it takes the newest Python.
$(NEWEST)/ready: pyproject.toml constraints.txt
	rm -rf $(@D)
	micromamba create --quiet --yes --prefix "$(CURDIR)/$(@D)" --channel conda-forge python pip
	$(@D)/bin/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

## The installed package, and real files

.PHONY: acceptance-test

# Needs git, the package index, and 4 GB in TMPDIR.
acceptance-test: $(READY)
	$(BIN)/pytest --quiet -m slow tests/system/acceptance $(ARGS)

## Power cuts, disk faults and fuzzing

CUTS ?= 1000
SEED ?= 1
FILE_SYSTEM ?= ext4
FUZZ_SECONDS ?= 600

.PHONY: crash-test fsync-test fuzz

# Needs root. In a mount namespace of its own, so that no mount outlives it.
crash-test: $(READY)
	CUTS=$(CUTS) SEED=$(SEED) FILE_SYSTEM=$(FILE_SYSTEM) unshare --mount \
		$(BIN)/pytest --quiet -m slow tests/system/crash $(ARGS)

fsync-test: $(READY)
	$(BIN)/python -m tests.system.crash.mutate $(ARGS)

fuzz: $(READY)
	$(BIN)/pip install --quiet atheris
	mkdir -p build/fuzz
	$(BIN)/python -m tests.system.crash.fuzz build/fuzz -artifact_prefix=build/fuzz- \
		-max_total_time=$(FUZZ_SECONDS) -seed=$(SEED) -timeout=20 -verbosity=0 -print_final_stats=1

## Random histories of `ckpt run`

HISTORIES ?= 1000

.PHONY: history-test

history-test: $(READY)
	HISTORIES=$(HISTORIES) SEED=$(SEED) \
		$(BIN)/pytest --quiet --capture no -m slow tests/system/histories $(ARGS)

.PHONY: runner-test

# These start many processes each, which would take `make test` past its three minutes.
runner-test: $(READY)
	$(BIN)/pytest --quiet -m slow --numprocesses 3 tests/system/runner $(ARGS)

## Real programs, and process images

# Needs root. Only loopback is there, since MPI and DMTCP listen on every address.
OWN_NETWORK := unshare --mount --net sh -ec 'ip link set lo up; \
	mount -t tmpfs -o mode=755 tmpfs /run; . tests/support/share-checkout.sh; exec "$$@"' -
PROGRAM_PACKAGES ?= cp2k gfortran iproute2 lammps libopenmpi-dev openmpi-bin python3-numpy

.PHONY: program-test image-test

program-test: $(READY)
	tests/system/schedulers/install.sh $(PROGRAM_PACKAGES)
	$(OWN_NETWORK) $(BIN)/pytest --quiet -m slow --numprocesses 3 tests/system/programs $(ARGS)

# DMTCP is tested too if dmtcp_launch is on the PATH.
image-test: $(READY)
	folder=$$(mktemp --directory) && trap 'rm -rf "$$folder"' EXIT && \
	tests/system/images/install-criu.sh $(BIN)/python "$$folder" && PATH="$$folder/bin:$$PATH" \
	$(OWN_NETWORK) $(BIN)/pytest --quiet -m slow --numprocesses 2 tests/system/images $(ARGS)

## Work folders on other file systems

.PHONY: folder-test

# Needs root, loop devices, FUSE, and Debian's acl, bindfs and e2fsprogs.
folder-test: $(READY)
	unshare --mount sh -ec 'mount -t tmpfs -o mode=755 tmpfs /run; \
		. tests/support/share-checkout.sh; exec "$$@"' - \
		$(BIN)/pytest --quiet -m slow --numprocesses 2 tests/system/folders $(ARGS)

## A frozen disk, an unread pipe, and no inodes

.PHONY: stuck-test

# Needs root. In a mount namespace of its own, so that no mount outlives it. The tests mostly wait.
stuck-test: $(READY)
	unshare --mount $(BIN)/pytest --quiet -m slow --numprocesses 3 tests/system/stuck $(ARGS)

## MUNGE

.PHONY: munge-test

# Needs root and Debian's munge. It starts its own munged, and leaves the system's alone.
munge-test: $(READY)
	$(BIN)/pytest --quiet -m slow tests/system/munge $(ARGS)

## The report, in a real browser

.PHONY: browser-test

# Needs chromium and chromedriver.
browser-test: $(READY)
	$(BIN)/pytest --quiet -m slow tests/system/browser $(ARGS)

## A fleet

SEAWEEDFS := $(CURDIR)/build/seaweedfs
WITH_WEED := PATH="$$PATH:$(SEAWEEDFS)/bin"

.PHONY: fleet fleet-test fleet-setup

fleet: $(READY)
	@exec $(BIN)/python -m tests.support.fleet build/fleet

ENGINE ?= ceph
CEPH_PACKAGES := ceph-fuse ceph-mds ceph-mon ceph-osd curl iproute2 radosgw
FLEET_TESTS ?= tests/system/fleet tests/storage/bucket tests/storage/test_contract.py \
	tests/storage/test_pending_contract.py tests/client/test_server_lists.py

# Needs root. ENGINE is ceph, seaweedfs, folder or cephfs.
fleet-test: $(READY) $(if $(filter seaweedfs,$(ENGINE)),fleet-setup)
	$(if $(filter ceph%,$(ENGINE)),tests/system/schedulers/install.sh $(CEPH_PACKAGES))
	ENGINE=$(ENGINE) $(WITH_WEED) tests/support/fleet/isolated.sh \
		$(BIN)/pytest --quiet -m slow $(FLEET_TESTS) $(ARGS)

fleet-setup:
	@if $(WITH_WEED) command -v weed >/dev/null; then :; \
	elif command -v micromamba >/dev/null; then \
	  micromamba create --quiet --yes --prefix "$(SEAWEEDFS)" --channel conda-forge seaweedfs=4.18; \
	else echo "Put SeaweedFS's weed, or micromamba to install it, on the PATH." >&2; exit 1; fi

## Earlier releases

COMPAT := build/compat
RELEASES = $(shell cat tests/system/compat/releases.txt)

.PHONY: compat-test

# Needs this repository's history, and the package index.
compat-test: $(READY) fleet-setup $(RELEASES:%=$(COMPAT)/%/ready)
	$(WITH_WEED) $(BIN)/pytest --quiet -m slow --numprocesses 2 --dist loadfile \
		tests/system/compat $(ARGS)

$(COMPAT)/%/ready:
	@git cat-file -e '$*^{commit}' || { \
	  echo "This clone lacks the release $*. If it is shallow, run: git fetch --unshallow" >&2; exit 1; }
	rm -rf $(@D) && mkdir -p $(@D)/source
	git archive $* | tar --extract --directory $(@D)/source
	$(PYTHON) -m venv $(@D)/venv
	$(@D)/venv/bin/pip install --quiet --constraint $(@D)/source/constraints.txt './$(@D)/source[s3]'
	touch $@

## Crowds and long histories

.PHONY: soak-test

soak-test: $(READY)
	$(BIN)/pytest --quiet --capture no -m slow tests/system/soak $(ARGS)

## Condor's legacy protocol

.PHONY: condor-wire-test

condor-wire-test: $(READY)
	$(BIN)/pytest --quiet --capture no -m slow tests/system/condor_wire \
		tests/daemon/condor_wire $(ARGS)

## A real HTCondor pool

# Debian 13 has HTCondor 23.9. Add `unstable` for the newest release.
CONDOR_SUITES ?= trixie

.PHONY: condor-test

# Needs Debian's apt, the package index, and 1 GB in TMPDIR for each suite.
condor-test: $(READY)
	folder=$$(mktemp --directory) && trap 'rm -rf "$$folder"' EXIT && \
	tests/system/htcondor/install.sh $(BIN)/python "$$folder" $(CONDOR_SUITES) && \
	CONDOR_INSTALLED="$$folder" CONDOR_SUITES="$(CONDOR_SUITES)" \
		$(BIN)/pytest --quiet -m slow tests/system/htcondor $(ARGS)

## Slurm and Grid Engine

SCHEDULER_PACKAGES := gridengine-client gridengine-exec gridengine-master gromacs iproute2 munge \
	procps slurm-wlm

.PHONY: scheduler-test recipe-test

OWN_HOST := unshare --net --uts --mount --pid --fork --kill-child --mount-proc \
	tests/system/schedulers/enter.sh

# Needs root. OpenPBS and Kubernetes are tested where their programs are on the PATH.
recipe-test: $(READY)
	tests/system/schedulers/install.sh iproute2
	$(OWN_HOST) $(BIN)/pytest --quiet -m slow --timeout 600 tests/system/recipes $(ARGS)

# Needs root. The tests mostly wait for a scheduler, so many run at once.
scheduler-test: $(READY)
	tests/system/schedulers/install.sh $(SCHEDULER_PACKAGES)
	$(OWN_HOST) $(BIN)/pytest --quiet -m slow --numprocesses 6 --maxschedchunk 1 --timeout 600 \
		tests/system/schedulers $(ARGS)

## PyTorch, Lightning and Hugging Face's Trainer

TRAINING := build/training

.PHONY: training-test

# Needs root, for a network of its own: torchrun listens on every address.
training-test: $(TRAINING)/ready
	$(OWN_NETWORK) $(TRAINING)/bin/pytest --quiet -m slow --numprocesses 2 tests/system/training $(ARGS)

$(TRAINING)/ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --constraint constraints.txt \
		--editable '.[dev,dcp,lightning,transformers]' h5py pandas pyarrow torchdata
	touch $@

## The files under deploy/

DEPLOY := build/deploy
DEPLOY_TOOLS = $(CURDIR)/$(DEPLOY)/tools/bin:$(CURDIR)/$(DEPLOY)/compose/bin:$(SEAWEEDFS)/bin

.PHONY: deploy-test

# Needs root. In a mount namespace of its own, so that no mount outlives it.
deploy-test: $(READY) $(DEPLOY)/ready fleet-setup
	PATH="$(DEPLOY_TOOLS):$$PATH" unshare --mount \
		$(BIN)/pytest --quiet -m slow tests/system/deploy $(ARGS)

$(DEPLOY)/ready: tests/system/deploy/prepare.sh pyproject.toml constraints.txt | $(READY)
	tests/system/deploy/prepare.sh $(DEPLOY)
	touch $@

## The benchmark

BENCH := build/bench
BENCH_PIP := $(BENCH)/venv/bin/pip install --quiet --constraint constraints.txt
# BENCH_COMMIT=81323e9 measures that commit of this repository in place of the checkout.
BENCH_HASH = $(or $(shell git rev-parse --verify --quiet '$(BENCH_COMMIT)^{commit}'),$(error $(BENCH_COMMIT) is not a commit))
BENCH_HOME := $(BENCH)$(if $(BENCH_COMMIT),/commits/$(BENCH_HASH))

.PHONY: bench bench-setup

bench: bench-setup
	PATH="$(CURDIR)/$(BENCH)/minio/bin:$(CURDIR)/$(BENCH)/s3/bin:$$PATH:/usr/sbin:/sbin" exec $(BENCH_HOME)/venv/bin/python -m bench $(ARGS)

bench-setup: $(BENCH_HOME)/installed
	@bench/install-peers.sh $(BENCH)

$(BENCH)/venv/ready:
	$(PYTHON) -m venv $(BENCH)/venv
	$(BENCH_PIP) torch==2.13.0 numpy || echo "PyTorch is not installed, so its scenario will be skipped."
	touch $@

$(BENCH)/commits/%/installed:
	$(PYTHON) -m venv $(@D)/venv
	$(@D)/venv/bin/pip install --quiet --constraint constraints.txt 'ckptserver[s3] @ git+file://localhost$(CURDIR)@$*'
	touch $@

# Not editable: the benchmark times the package as a user gets it, bytecode included.
$(BENCH)/installed: $(BENCH)/venv/ready pyproject.toml constraints.txt $(shell find src -name '*.py')
	$(BENCH_PIP) '.[s3]'
	touch $@
