"""One suite for each `test_NAME.py` here; `kubeletkit e2e NAME` runs it."""
