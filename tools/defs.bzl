"""The macros that this repository's BUILD files are made of."""

load("@rules_python//python:defs.bzl", "py_binary", "py_library", "py_test")
load(":layers.bzl", "layer_visibility")

_NAMESPACE = "kubeletkit/__init__.py"

def kubeletkit_library(name, srcs, deps = [], data = [], public = None, **kwargs):
    """A part of the `kubeletkit` namespace, visible to the layers above its own.

    Args:
      name: the target's name.
      srcs: Python files below `kubeletkit/`.
      deps: libraries, and packages as `@pypi//NAME`.
      data: other files that the code reads.
      public: whether other repositories may use it. By default only the target named after its
        package is public.
      **kwargs: passed to py_library.
    """
    if not native.existing_rule("_namespace"):
        # Unless a repository opts out, rules_python writes an empty __init__.py where it finds
        # none, and the first of those on the import path would hide all our other packages.
        native.genrule(
            name = "_namespace",
            srcs = ["//tools:namespace.py.in"],
            outs = [_NAMESPACE],
            cmd = "cp $< $@",
        )
    if public == None:
        public = name == native.package_name().rpartition("/")[2]
    py_library(
        name = name,
        srcs = srcs + [_NAMESPACE],
        data = data + native.glob(["kubeletkit/*/py.typed"], allow_empty = True),
        imports = ["."],
        visibility = kwargs.pop("visibility", None) or layer_visibility(public),
        deps = deps,
        **kwargs
    )

def kubeletkit_binary(name, entry_point, deps, **kwargs):
    """A program that starts in the folder where `bazel run` was called.

    Args:
      name: the target's name.
      entry_point: `MODULE:FUNCTION`, as for a console script. Its result is the exit status.
      deps: the libraries that hold it.
      **kwargs: passed to py_binary: `args`, `data`, `tags`, `visibility`.
    """
    module, function = entry_point.split(":")
    main = name + "_main.py"
    common = {key: kwargs[key] for key in ("tags", "visibility") if key in kwargs}
    native.genrule(
        name = "_%s_main" % name,
        srcs = ["//tools:entry_point.py.in"],
        outs = [main],
        cmd = "sed -e s/%%module%%/%s/ -e s/%%function%%/%s/ $< > $@" % (module, function),
        tags = kwargs.get("tags"),
    )

    # The program's file cannot have the target's name, which may be that of a folder beside it.
    py_binary(name = name + "_bin", srcs = [main], main = main, deps = deps, **kwargs)
    native.alias(name = name, actual = name + "_bin", **common)

def pytest_tests(name, deps, srcs = None, data = [], size = "small", **kwargs):
    """One py_test for each test file, named after it, and a test_suite of them all.

    The other files below `tests/` (helpers, conftest.py, data) are available to every test.

    Args:
      name: the suite's name.
      deps: what the tests import, other than pytest and hypothesis.
      srcs: the test files; by default, every `test_*.py` below `tests/`.
      data: further files that the tests read.
      size: the size of each test.
      **kwargs: passed to each py_test.
    """
    pattern = "tests/**/test_*.py"
    if srcs == None:
        srcs = native.glob([pattern])
    shared = native.glob(["tests/**"], exclude = [pattern, "**/__pycache__/**"], allow_empty = True)
    tests = {src.removeprefix("tests/").removesuffix(".py").replace("/", "_"): src for src in srcs}
    for test, src in tests.items():
        py_test(
            name = test,
            size = size,
            srcs = [src, "//tools:pytest_main.py"],
            args = ["$(rootpath %s)" % src],
            data = data + shared,
            main = "//tools:pytest_main.py",
            deps = deps + ["//tools:pytest_support"],
            **kwargs
        )
    native.test_suite(name = name, tests = tests.keys(), tags = kwargs.get("tags"))
