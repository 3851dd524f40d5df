SEAWEEDFS := $(CURDIR)/build/seaweedfs
WITH_WEED := PATH="$$PATH:$(SEAWEEDFS)/bin"

.PHONY: fleet fleet-test fleet-setup

fleet: $(READY) fleet-setup
	@$(WITH_WEED) exec $(BIN)/python -m tests.support.fleet build/fleet

fleet-test: $(READY) fleet-setup
	$(WITH_WEED) $(BIN)/pytest --quiet -m slow tests/system/fleet tests/storage/bucket \
		tests/storage/test_contract.py $(ARGS)

fleet-setup:
	@if $(WITH_WEED) command -v weed >/dev/null; then :; \
	elif command -v micromamba >/dev/null; then \
	  micromamba create --quiet --yes --prefix "$(SEAWEEDFS)" --channel conda-forge seaweedfs=4.18; \
	else echo "Put SeaweedFS's weed, or micromamba to install it, on the PATH." >&2; exit 1; fi
