"""Files with a sound checksum and any content. Damaged ones are tested with `Checkpoint`."""

from hypothesis import example, given
from hypothesis import strategies as st

from kubeletkit.internal.store import CorruptCheckpoint
from kubeletkit.runtime.records import Files

WORDS = ["", "a", "static", "0-3", "0,2", "3-1", "9", "2025-01-01T00:00:00+00:00"]
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.sampled_from(WORDS),
    lambda inner: st.lists(inner, max_size=5) | st.dictionaries(st.sampled_from(WORDS), inner),
    max_leaves=8,
)
RUN = {
    "id": "1",
    "pod_uid": "a",
    "name": "main",
    "attempt": 0,
    "image": "app",
    "started_at": "2025-01-01T00:00:00+00:00",
    "finished_at": None,
}


def altered(sound):
    return st.builds(lambda key, value: sound | {key: value}, st.sampled_from(list(sound)), VALUES)


@given(VALUES | st.fixed_dictionaries({"container": VALUES | altered(RUN)}))
@example({"container": RUN})
def test_any_container_record_is_read_or_reported_corrupt(tmp_path_factory, data):
    files = Files(tmp_path_factory.mktemp("run"))
    files.checkpoint.save(data)
    try:
        record = files.load()
    except CorruptCheckpoint:
        assert data != {"container": RUN}
    else:
        assert record is None if data is None else record.container.id == data["container"]["id"]
