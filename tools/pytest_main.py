"""The main program of every py_test: pytest, with the settings of pyproject.toml."""

import os
import sys

import pytest
import pytest_asyncio.plugin


def main() -> int:
    options = [
        "--config-file=pyproject.toml",
        # pytest rewrites every module of a plugin that it finds by itself, and in a sandbox
        # cannot keep the result. For hypothesis, that takes longer than most tests.
        "--disable-plugin-autoload",
        *("-p", "_hypothesis_pytestplugin"),
        *("-p", "no:cacheprovider"),
    ]
    if report := os.environ.get("XML_OUTPUT_FILE"):
        options.append(f"--junit-xml={report}")
    if test_filter := os.environ.get("TESTBRIDGE_TEST_ONLY"):
        options += ["-k", test_filter]
    if scratch := os.environ.get("TEST_TMPDIR"):
        options.append(f"--basetemp={scratch}/pytest")
        os.environ["HYPOTHESIS_STORAGE_DIRECTORY"] = f"{scratch}/hypothesis"
    return pytest.main([*options, *sys.argv[1:]], plugins=[pytest_asyncio.plugin])


if __name__ == "__main__":
    sys.exit(main())
