BENCH := build/bench
BENCH_PIP := $(BENCH)/venv/bin/pip install --quiet --constraint constraints.txt

.PHONY: bench bench-setup

bench: bench-setup
	PATH="$(CURDIR)/$(BENCH)/minio/bin:$(CURDIR)/$(BENCH)/s3/bin:$$PATH:/usr/sbin:/sbin" exec $(BENCH)/venv/bin/python -m bench $(ARGS)

bench-setup: $(BENCH)/installed
	@bench/install-peers.sh $(BENCH)

$(BENCH)/venv/ready:
	$(PYTHON) -m venv $(BENCH)/venv
	$(BENCH_PIP) torch==2.13.0 numpy || echo "PyTorch is not installed, so its scenario will be skipped."
	touch $@

# Not editable: the benchmark times the package as a user gets it, bytecode included.
$(BENCH)/installed: $(BENCH)/venv/ready pyproject.toml constraints.txt $(shell find src -name '*.py')
	$(BENCH_PIP) '.[s3]'
	touch $@
