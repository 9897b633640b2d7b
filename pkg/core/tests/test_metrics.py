import pytest
from prometheus_client.parser import text_string_to_metric_families

from kubeletkit.internal.metrics import Counter, Gauge, Histogram, exposition


def test_a_counter_keeps_its_name_and_only_one_without_labels_starts_at_zero():
    plain, labelled = Counter("b_count", "Bs."), Counter("a_total", "As.", "z", "y")
    assert (
        exposition([plain, labelled]) == "# HELP b_count Bs.\n# TYPE b_count counter\nb_count 0\n"
    )
    labelled.add("1", "2")
    labelled.add("1", "2", amount=2)
    assert exposition([plain, labelled]).splitlines()[2] == 'a_total{y="2",z="1"} 3'


def test_a_label_stays_text():
    text = 'a "quote", a \\ and\na line'
    gauge = Gauge("g", "G.", "name", read=lambda: {(text,): 7})
    (family,) = text_string_to_metric_families(exposition([gauge]))
    assert [(sample.labels, sample.value) for sample in family.samples] == [({"name": text}, 7)]


def test_buckets_are_cumulative_and_include_their_bound():
    histogram = Histogram("h", "H.", buckets=(1, 2.5))
    for amount in (1, 2, 9):
        histogram.observe(amount)
    assert list(histogram.lines()) == [
        *('h_bucket{le="1"} 1', 'h_bucket{le="2.5"} 2', 'h_bucket{le="+Inf"} 3'),
        *("h_sum 12", "h_count 3"),
    ]


def test_a_block_that_raises_is_timed_too():
    histogram = Histogram("h", "H.", "error")
    with pytest.raises(KeyError), histogram.timing(lambda error: (type(error).__name__,)):
        raise KeyError
    assert 'h_count{error="KeyError"} 1' in histogram.lines()
