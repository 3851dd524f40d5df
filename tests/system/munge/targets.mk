.PHONY: munge-test

# Needs root and Debian's munge. It starts its own munged, and leaves the system's alone.
munge-test: $(READY)
	$(BIN)/pytest --quiet -m slow tests/system/munge $(ARGS)
