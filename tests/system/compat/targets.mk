COMPAT := build/compat

.PHONY: compat-test

# Needs this repository's history, and the package index.
compat-test: $(READY) fleet-setup $(patsubst %,$(COMPAT)/%/ready,$(shell cat tests/system/compat/releases.txt))
	$(WITH_WEED) $(BIN)/pytest --quiet -m slow tests/system/compat $(ARGS)

$(COMPAT)/%/ready:
	@git cat-file -e '$*^{commit}' || { \
	  echo "This clone lacks the release $*. If it is shallow, run: git fetch --unshallow" >&2; exit 1; }
	rm -rf $(@D) && mkdir -p $(@D)/source
	git archive $* | tar --extract --directory $(@D)/source
	$(PYTHON) -m venv $(@D)/venv
	$(@D)/venv/bin/pip install --quiet --constraint $(@D)/source/constraints.txt './$(@D)/source[s3]'
	touch $@
