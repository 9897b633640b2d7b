"""The Python rules. Bazel refuses any attribute that is not declared here."""

load("@interpreter//:path.bzl", "PYTHON")

_ImportsInfo = provider(
    "What a target adds to the import path.",
    fields = {"paths": "depset of folders: absolute, or relative to the runfiles"},
)

def _imports(ctx):
    package = "/".join([ctx.label.repo_name or ctx.workspace_name, ctx.label.package])
    return depset(
        [package if path == "." else package + "/" + path for path in ctx.attr.imports],
        transitive = [dep[_ImportsInfo].paths for dep in ctx.attr.deps],
    )

def _runfiles(ctx):
    return ctx.runfiles(ctx.files.srcs + ctx.files.data).merge_all(
        [target[DefaultInfo].default_runfiles for target in ctx.attr.deps + ctx.attr.data],
    )

def _library(ctx):
    return [
        DefaultInfo(files = depset(ctx.files.srcs), runfiles = _runfiles(ctx)),
        _ImportsInfo(paths = _imports(ctx)),
    ]

def _shell_word(path):
    quoted = "'%s'" % path.replace("'", "'\\''")
    return quoted if path.startswith("/") else '"$RUNFILES_DIR"/' + quoted

def _main(ctx):
    if ctx.file.main:
        return ctx.file.main
    for src in ctx.files.srcs:
        if src.basename == ctx.label.name + ".py":
            return src
    fail("srcs has no %s.py: set `main`" % ctx.label.name)

def _program(ctx):
    main = _main(ctx)
    if main not in ctx.files.srcs:
        fail("`main` must be listed in srcs")
    imports = [ctx.workspace_name] + _imports(ctx).to_list()
    launcher = ctx.actions.declare_file(ctx.label.name)
    ctx.actions.expand_template(
        template = ctx.file._launcher,
        output = launcher,
        substitutions = {
            "%imports%": ":".join([_shell_word(path) for path in imports]),
            "%main%": _shell_word(ctx.workspace_name + "/" + main.short_path),
            "%python%": _shell_word(PYTHON),
        },
        is_executable = True,
    )
    return [DefaultInfo(executable = launcher, runfiles = _runfiles(ctx))]

def _test(ctx):
    return _program(ctx) + [RunEnvironmentInfo(inherited_environment = ctx.attr.env_inherit)]

def _wheel(ctx):
    return [_ImportsInfo(paths = depset(ctx.attr.paths))]

_LIBRARY_ATTRS = {
    "data": attr.label_list(allow_files = True),
    "deps": attr.label_list(providers = [_ImportsInfo]),
    "imports": attr.string_list(),
    "srcs": attr.label_list(allow_files = [".py"]),
}

_PROGRAM_ATTRS = _LIBRARY_ATTRS | {
    "main": attr.label(allow_single_file = [".py"]),
    "_launcher": attr.label(default = ":launcher.sh", allow_single_file = True),
}

_TEST_ATTRS = _PROGRAM_ATTRS | {"env_inherit": attr.string_list()}

py_library = rule(implementation = _library, attrs = _LIBRARY_ATTRS)
py_binary = rule(implementation = _program, attrs = _PROGRAM_ATTRS, executable = True)
py_test = rule(implementation = _test, attrs = _TEST_ATTRS, test = True)

wheel = rule(
    doc = """A package that is imported from where it was unpacked, with its compiled bytecode.

    That spares each test thousands of links. Its paths hold a hash of the lock file, so a new
    lock still changes every launcher and runs every test again.
    """,
    implementation = _wheel,
    attrs = {"paths": attr.string_list()},
)
