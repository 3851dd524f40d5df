.PHONY: acceptance-test

# Needs git, the package index, and 4 GB in TMPDIR.
acceptance-test: $(READY)
	$(BIN)/pytest --quiet -m slow tests/system/acceptance $(ARGS)
