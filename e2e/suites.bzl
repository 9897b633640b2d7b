"""Names the suites as `kubeletkit e2e` does, so that a new one gets its target unasked."""

def suite_names(files):
    """Returns NAME for each `suites/test_NAME.py` and each `suites/test_NAME/`.

    Args:
      files: the Python files below `suites/`.
    """
    tops = {file.partition("/suites/")[2].partition("/")[0]: None for file in files}
    return [top.removeprefix("test_").removesuffix(".py") for top in tops if top.startswith("test_")]
