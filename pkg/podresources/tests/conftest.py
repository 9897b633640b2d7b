import pytest

from .fakes import ScriptedKubelet


@pytest.fixture
def kubelet(short_tmp):
    scripted = ScriptedKubelet(short_tmp)
    scripted.start()
    yield scripted
    scripted.stop()
