from pathlib import Path

import pytest

from tools.check_imports import private_imports


@pytest.mark.parametrize(
    ("path", "source", "refused"),
    [
        ("pkg/cli/kubeletkit/cli/a.py", "from kubeletkit.dra._slices import plan", True),
        ("pkg/cli/kubeletkit/cli/a.py", "from kubeletkit.dra import Device, _slices", True),
        ("pkg/cli/kubeletkit/cli/a.py", "def f():\n  import kubeletkit.dra.kubelet._health", True),
        ("pkg/cli/tests/test_a.py", "from kubeletkit.dra.rules import _key", True),
        ("tools/qa/soak/a.py", "from kubeletkit.e2e._a import b", True),
        ("pkg/dra/kubeletkit/dra/a.py", "from kubeletkit.core._errors import UsageError", True),
        ("pkg/cli/kubeletkit/cli/a.py", "from kubeletkit.dra import rules as _rules", False),
        ("pkg/dra/tests/test_a.py", "from kubeletkit.dra._slices import plan", False),
        ("e2e/tests/test_a.py", "from kubeletkit.e2e.suites import _groups", False),
    ],
)
def test_only_another_packages_private_names_are_refused(path, source, refused):
    assert bool(list(private_imports(Path(path), source))) == refused
