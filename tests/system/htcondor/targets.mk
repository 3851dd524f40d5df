# Debian 13 has HTCondor 23.9. Add `unstable` for the newest release.
CONDOR_SUITES ?= trixie

.PHONY: condor-test

# Needs Debian's apt, the package index, and 1 GB in TMPDIR for each suite.
condor-test: $(READY)
	folder=$$(mktemp --directory) && trap 'rm -rf "$$folder"' EXIT && \
	tests/system/htcondor/install.sh $(BIN)/python "$$folder" $(CONDOR_SUITES) && \
	CONDOR_INSTALLED="$$folder" CONDOR_SUITES="$(CONDOR_SUITES)" \
		$(BIN)/pytest --quiet -m slow tests/system/htcondor $(ARGS)
