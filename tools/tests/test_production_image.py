"""What runs on a node needs only deploy/production.txt, and the other commands say what is gone."""

import ast
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import kubeletkit

LISTED = re.findall(r"(?m)^\w.*", (Path(__file__).parents[2] / "deploy/production.txt").read_text())
MODULES = {"grpcio": "grpc", "protobuf": "google", "pyyaml": "yaml"}
PRESENT = {MODULES.get(name, name.replace("-", "_")) for name in LISTED}
BROUGHT_BY_AIOHTTP = {"multidict", "yarl"}
ABSENT = ("absl", "celpy", "cryptography", "kubernetes", "lark", "pytest", "rattler")

# These run only when a caller hands over an object of the official client.
ON_REQUEST = {(f"kubeletkit.internal.kube.{name}", "kubernetes") for name in ("json", "official")}


def source(module):
    for folder in kubeletkit.__path__:
        path = Path(folder, *module.split(".")[1:])
        for file in (path / "__init__.py", path.with_suffix(".py")):
            if file.is_file():
                return file.read_text()
    return ""


def imports(node):
    """Those inside functions too, but not those that only a type checker sees."""
    match node:
        case ast.Import(names=names):
            yield from (alias.name for alias in names)
        case ast.ImportFrom(module=module, names=names):
            yield from (f"{module}.{alias.name}" for alias in names)
        case ast.If(test=ast.Name(id="TYPE_CHECKING")):
            pass
        case _:
            for child in ast.iter_child_nodes(node):
                yield from imports(child)


def libraries(module):
    """Each (importer, library) that can be reached from one of our modules."""
    found, seen, pending = set(), {"kubeletkit"}, [module]
    while pending:
        if (module := pending.pop()) not in seen:
            seen.add(module)
            pending.append(module.rpartition(".")[0])
            for name in imports(ast.parse(source(module))):
                if (top := name.partition(".")[0]) == "kubeletkit":
                    pending.append(name)
                elif top not in sys.stdlib_module_names:
                    found.add((module, top))
    return found


@pytest.mark.parametrize(
    "module",
    ["deviceplugin", "dra", "podresources", "cli._plugin", "cli._resources", "cli._resize"],
)
def test_what_runs_in_production_imports_only_what_the_image_has(module):
    used = libraries(f"kubeletkit.{module}") - ON_REQUEST
    assert used
    assert {each for each in used if each[1] not in PRESENT | BROUGHT_BY_AIOHTTP} == set()


def test_an_import_inside_a_function_is_seen():
    assert "rattler" in {library for _, library in libraries("kubeletkit.cli._cluster")}


@pytest.fixture
def run(short_tmp):
    for name in ABSENT:
        (short_tmp / f"{name}.py").write_text("raise ModuleNotFoundError(name=__name__)")
    path = os.pathsep.join([str(short_tmp), *map(os.path.abspath, sys.path)])
    folders = ("HOME", "KUBELETKIT_CACHE", "XDG_STATE_HOME", "KUBELET_ROOT")
    env = os.environ | dict.fromkeys(folders, str(short_tmp))
    env |= {"PYTHONPATH": path, "KUBECONFIG": str(short_tmp / "no-cluster")}

    def call(line):
        words = [sys.executable, "-m", "kubeletkit.cli", *line.split()]
        return subprocess.run(words, env=env, cwd=short_tmp, capture_output=True, text=True)

    return call


@pytest.mark.parametrize(
    "line", ["cluster up", "e2e pod_resize", "check dra-driver -- true", "explain claim/a"]
)
def test_a_command_whose_dependency_is_absent_says_so_in_a_sentence(run, line):
    done = run(line)
    assert done.returncode == 1
    sentence = rf"kubeletkit: this command needs the Python module ({'|'.join(ABSENT)}), .*\n"
    assert re.fullmatch(sentence, done.stderr), done.stderr


def test_a_driver_needs_none_of_them(run):
    done = run("plugin --dra --resource example.com/null --path /dev/null --dry-run")
    assert "null.example.com" in done.stdout, done.stderr
