.PHONY: soak-test

soak-test: $(READY)
	$(BIN)/pytest --quiet --capture no -m slow tests/soak $(ARGS)
	$(BIN)/pytest --quiet -m slow tests/test_job_model.py $(ARGS)
