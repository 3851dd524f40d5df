.PHONY: soak-test

soak-test: $(READY)
	$(BIN)/pytest --quiet --capture no -m slow tests/system/soak $(ARGS)
