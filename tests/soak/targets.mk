.PHONY: soak-test

soak-test: $(READY)
	$(BIN)/pytest --quiet --capture no -m slow tests/soak tests/test_job_model.py $(ARGS)
