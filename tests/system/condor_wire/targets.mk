.PHONY: condor-wire-test

condor-wire-test: $(READY)
	$(BIN)/pytest --quiet --capture no -m slow tests/system/condor_wire \
		tests/daemon/condor_wire $(ARGS)
