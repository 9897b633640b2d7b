"""Tells the rules which interpreter tools/bazel chose."""

def _interpreter(ctx):
    ctx.file("BUILD.bazel")
    ctx.file("path.bzl", "PYTHON = %r\n" % ctx.getenv("STAND_IN_PYTHON"))

interpreter = repository_rule(implementation = _interpreter)
