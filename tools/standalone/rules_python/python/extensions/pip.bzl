"""`pip.parse`: a repository with one target, `@HUB//NAME`, for each package of a lock file."""

_BUILD = """\
load("{rules}", "wheel")

wheel(name = "{name}", paths = {paths}, visibility = ["//visibility:public"])
"""

def _hub(ctx):
    ctx.watch(ctx.attr.lock)
    installer = [ctx.getenv("STAND_IN_PYTHON"), "-B", "-E", ctx.getenv("STAND_IN_INSTALLER")]
    result = ctx.execute(installer + [ctx.path(ctx.attr.lock)], timeout = 3600)
    if result.return_code:
        fail(result.stderr)
    rules = Label("//python/private:rules.bzl")
    for name, paths in json.decode(result.stdout).items():
        ctx.file(name + "/BUILD.bazel", _BUILD.format(rules = rules, name = name, paths = paths))

hub = repository_rule(implementation = _hub, attrs = {"lock": attr.label()})

def _pip(ctx):
    locks = {}
    for module in ctx.modules:
        for tag in module.tags.parse:
            if locks.setdefault(tag.hub_name, tag.requirements_lock) != tag.requirements_lock:
                fail("the stand-in needs one lock file for all versions of " + tag.hub_name)
    for name, lock in locks.items():
        hub(name = name, lock = lock)

pip = module_extension(
    implementation = _pip,
    tag_classes = {
        "parse": tag_class(attrs = {
            "hub_name": attr.string(mandatory = True),
            "python_version": attr.string(mandatory = True),
            "requirements_lock": attr.label(mandatory = True),
        }),
    },
)
