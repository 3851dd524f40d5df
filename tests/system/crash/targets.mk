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
