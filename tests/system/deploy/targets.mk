DEPLOY := build/deploy
DEPLOY_TOOLS = $(CURDIR)/$(DEPLOY)/tools/bin:$(CURDIR)/$(DEPLOY)/compose/bin:$(SEAWEEDFS)/bin

.PHONY: deploy-test

# Needs root. In a mount namespace of its own, so that no mount outlives it.
deploy-test: $(READY) $(DEPLOY)/ready fleet-setup
	PATH="$(DEPLOY_TOOLS):$$PATH" unshare --mount $(BIN)/pytest --quiet -m slow tests/system/deploy $(ARGS)

$(DEPLOY)/ready: tests/system/deploy/prepare.sh pyproject.toml constraints.txt | $(READY)
	tests/system/deploy/prepare.sh $(DEPLOY)
	touch $@
