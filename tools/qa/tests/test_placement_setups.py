import itertools
import json
from random import Random

from kubeletkit.node.config import load_config
from tools.qa.parity.subjects.placement.setups import setups


def test_a_run_of_1000_operations_meets_every_machine_policy_and_option(tmp_path):
    met = set()
    for setup in itertools.islice(setups(Random(1), tmp_path), 25):
        (path := tmp_path / "config.json").write_text(json.dumps(setup.config))
        load_config(path)  # It refuses options that do not go together.
        met.update(setup.tags)
    kinds = (
        "machine",
        "CPU policy",
        "memory policy",
        "topology policy",
        "topology scope",
        "option",
    )
    assert [sum(tag.startswith(kind) for tag in met) for kind in kinds] == [5, 2, 2, 4, 2, 8]
