"""Accepts `explicit_init_py(default = True)`. These rules never write an __init__.py."""

def _config(ctx):
    for module in ctx.modules:
        if not all([tag.default for tag in module.tags.explicit_init_py]):
            fail("the stand-in writes no __init__.py files, which %s asks for" % module.name)

config = module_extension(
    implementation = _config,
    tag_classes = {"explicit_init_py": tag_class(attrs = {"default": attr.bool(mandatory = True)})},
)
