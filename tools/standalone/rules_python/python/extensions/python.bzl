"""Accepts requests for toolchains. Every target runs on the Python that ran tools/bazel."""

def _python(_ctx):
    pass

_VERSION = tag_class(attrs = {"python_version": attr.string(mandatory = True)})

python = module_extension(
    implementation = _python,
    tag_classes = {"defaults": _VERSION, "toolchain": _VERSION},
)
