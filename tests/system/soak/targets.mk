.PHONY: soak-test

soak-test: $(READY)
	$(BIN)/pytest --quiet --capture no -m slow tests/system/soak $(ARGS)
	$(BIN)/pytest --quiet -m slow tests/model/test_job_model.py $(ARGS)
