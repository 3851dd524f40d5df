SCHEDULER_PACKAGES := gridengine-client gridengine-exec gridengine-master gromacs iproute2 munge \
	procps slurm-wlm
TORCH_PYTHON ?= build/pytorch/bin/python

.PHONY: scheduler-test pytorch-test

# Needs root. The tests mostly wait for a scheduler, so many run at once.
scheduler-test: $(READY)
	tests/system/schedulers/install.sh $(SCHEDULER_PACKAGES)
	unshare --net --uts --mount --pid --fork --kill-child --mount-proc tests/system/schedulers/enter.sh \
		$(BIN)/pytest --quiet -m slow --numprocesses 6 --maxschedchunk 1 --timeout 600 \
		tests/system/schedulers $(ARGS)

pytorch-test: $(READY) $(TORCH_PYTHON)
	TORCH_PYTHON=$(abspath $(TORCH_PYTHON)) $(BIN)/pytest --quiet -m slow tests/system/pytorch $(ARGS)

build/pytorch/bin/python:
	$(PYTHON) -m venv build/pytorch
	build/pytorch/bin/pip install --quiet torch==2.13.0 --editable . || { rm -r build/pytorch; false; }
