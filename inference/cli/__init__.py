"""The commands: `python -m inference generate | accuracy | bench | build | report`."""
