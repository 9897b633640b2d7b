"""Ground that our packages share. It is not public: any of it may change in any release."""

# pyproject.toml reads it from here, since Bazel installs no package metadata to ask.
VERSION = "0.1.0"
