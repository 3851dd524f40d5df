.PHONY: demo

demo: $(READY)
	@$(BIN)/python examples/demo.py
