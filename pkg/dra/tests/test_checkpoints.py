"""Files with a sound checksum and any content. Damaged ones are tested with `Checkpoint`."""

from hypothesis import example, given
from hypothesis import strategies as st

from kubeletkit.dra._journal import Journal
from kubeletkit.dra.kubelet._health import HealthInfoCache
from kubeletkit.internal.store import Checkpoint, CorruptCheckpoint

WORDS = ["", "claim", "state", "boot", "cdi_names", "Healthy"]
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.sampled_from(WORDS),
    lambda inner: st.lists(inner, max_size=5) | st.dictionaries(st.sampled_from(WORDS), inner),
    max_leaves=8,
)
SOUND_HEALTH = {"driver": [["pool", "w0", "Healthy", "", 1]]}
ROWS = st.tuples(st.just("pool") | VALUES, st.just("w0"), st.just("Healthy"), VALUES, VALUES)


@given(VALUES)
@example({"claim": {}, "state": {"a": 1}})
def test_any_claim_file_is_read_or_reported_corrupt_and_kept(tmp_path_factory, data):
    path = tmp_path_factory.mktemp("claims") / "uid.json"
    Checkpoint(path, kind="PreparedClaim", version=1).save(data)
    try:
        entry = Journal(path.parent, "driver").load("uid")
    except CorruptCheckpoint:
        assert path.exists()
    else:
        assert entry is None if data is None else data.items() <= vars(entry).items()


@given(VALUES | st.fixed_dictionaries({"driver": st.lists(ROWS, max_size=2)}))
@example(SOUND_HEALTH)
def test_any_health_file_is_restored_or_leaves_health_unknown(tmp_path_factory, data):
    path = tmp_path_factory.mktemp("root") / "dra_health_state"
    Checkpoint(path, kind="DRAHealth", version=1).save(data)
    cache = HealthInfoCache(path, on_change=lambda *_: None, clock=lambda: 0)
    allowed = {"Healthy"} if data == SOUND_HEALTH else {"Healthy", "Unknown"}
    assert cache.of("driver", ("pool", "w0")).state in allowed
