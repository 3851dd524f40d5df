DEPLOY := build/deploy
DEPLOY_TOOLS = $(CURDIR)/$(DEPLOY)/tools/bin:$(CURDIR)/$(DEPLOY)/compose/bin:$(SEAWEEDFS)/bin

.PHONY: deploy-test

# Needs root. In a mount namespace of its own, so that no mount outlives it.
deploy-test: $(READY) $(DEPLOY)/ready fleet-setup
	PATH="$(DEPLOY_TOOLS):$$PATH" unshare --mount $(BIN)/pytest --quiet -m slow tests/deploy $(ARGS)

$(DEPLOY)/ready: tests/deploy/prepare.sh pyproject.toml constraints.txt | $(READY)
	tests/deploy/prepare.sh $(DEPLOY)
	touch $@
