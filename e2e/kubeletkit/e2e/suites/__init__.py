"""One suite for each `test_NAME.py` or `test_NAME/` here; `kubeletkit e2e NAME` runs it."""
