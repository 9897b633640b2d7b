from hypothesis import example, given
from hypothesis import strategies as st

from kubeletkit.internal.store import Checkpoint
from kubeletkit.resize.kubelet._state import AllocationState

WORDS = ["", "main", "requests", "limits", "cpu", "memory", "100m", "1K"]
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.sampled_from(WORDS),
    lambda inner: st.lists(inner, max_size=5) | st.dictionaries(st.sampled_from(WORDS), inner),
    max_leaves=8,
)
SIZES = {"main": {"requests": {"cpu": "100m"}}}
SOUND = {
    "allocated": SIZES,
    "actuated": SIZES,
    "pod_cgroup": {"cpu_shares": 102, "cpu_quota": None, "memory": None},
}
ALTERED = st.builds(
    lambda key, value: SOUND | {key: value},
    st.sampled_from(list(SOUND)),
    VALUES | VALUES.map(lambda amount: {"main": {"requests": {"cpu": amount}}}),
)


@given(VALUES | ALTERED)
@example(SOUND)
def test_any_record_is_restored_or_set_aside_and_harms_no_other(tmp_path_factory, data):
    folder = tmp_path_factory.mktemp("allocated_pods")
    for uid, content in (("any", data), ("sound", SOUND)):
        Checkpoint(folder / f"{uid}.json", kind="PodAllocation", version=1).save(content)
    state = AllocationState(folder)
    assert state.get("sound").allocated == SIZES
    assert (state.get("any") is None) == (folder / "any.json.corrupt-1").exists()
