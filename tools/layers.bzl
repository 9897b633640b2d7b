"""Which package may import which. Bazel's visibility enforces it."""

# Lowest first. A package may use those in the rows above its own, and none beside it.
_LAYERS = {
    "proto": ["proto"],
    "core": ["pkg/core"],
    "subsystems": ["pkg/deviceplugin", "pkg/dra", "pkg/podresources", "pkg/resize"],
    "parts": ["pkg/explain", "pkg/hostdriver", "pkg/images", "pkg/machine", "pkg/podgroups"],
    "runtime": ["pkg/runtime"],
    "node": ["pkg/node", "pkg/simdevices"],
    "cluster": ["pkg/cluster"],
    "harnesses": ["e2e", "pkg/check", "pkg/testing"],
    "cli": ["pkg/cli"],
}

def layer_groups(name):
    """Declares, for each layer, the package groups that may use it.

    Args:
      name: the prefix of the groups' names.
    """
    barred = []
    for layer, packages in _LAYERS.items():
        barred += ["-//%s/..." % package for package in packages]
        native.package_group(name = "%s_%s_public" % (name, layer), packages = ["public"] + barred)
        native.package_group(name = "%s_%s" % (name, layer), packages = ["//..."] + barred)

def layer_visibility(public):
    """Returns the visibility of a library in the current package.

    Args:
      public: whether other repositories may use it too.

    Returns:
      A list of labels.
    """
    here = native.package_name()
    for layer, packages in _LAYERS.items():
        if here in packages:
            return ["//tools:above_%s%s" % (layer, "_public" if public else ""), ":__subpackages__"]
    fail("%s has no layer: add it to tools/layers.bzl" % here)
