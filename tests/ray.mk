# Only the slow tests need Ray.
ifneq ($(origin PYTHON),command line)
test-slow: $(VENV)/.ray
endif

$(VENV)/.ray: $(VENV)/.installed
	$(INSTALL) -e ".[ray]"
	touch $@
