import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kubeletkit.core import UsageError
from kubeletkit.internal.documents import Fields, load_document, parse_documents

TEXT = "# a comment\nname: é\nitems: [1, 2]\n"


def fields(text):
    return Fields(parse_documents(text.encode(), "f.yaml")[0], "f.yaml")


@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode(),
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.replace("\n", "\r\n").encode(),
        f"---\n{TEXT}---\n".encode(),
        '{\n\t"name": "é",\n\t"items": [1, 2]\n}'.encode("utf-8-sig"),
    ],
)
def test_every_way_to_save_a_file_reads_the_same(data):
    assert parse_documents(data, "f") == [{"name": "é", "items": [1, 2]}]


@pytest.mark.parametrize("spelling", ["0403", "1.10", "0x1f", "1_000", "12:30", "2024-01-02"])
def test_a_number_read_as_text_keeps_its_spelling(spelling):
    assert fields(f"key: {spelling}").text("key") == spelling


@pytest.mark.parametrize("spelling", ["10", '"10"', "010", "10.0"])
def test_a_whole_number_is_decimal(spelling):
    assert fields(f"key: {spelling}").get("key", int) == 10


def doubling(template):
    steps = (f"k{n}: &a{n} " + template.replace("X", f"*a{n - 1}") for n in range(1, 40))
    return "\n".join(["k0: &a0 {x: 1}", *steps]).encode()


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"a: 1\na: 2", "'a' is given more than once"),
        (b'{"a": 1, "a": 2}', "'a' is given more than once"),
        (b"a: 1\n b: 2", "line 2: not valid YAML"),
        (b"a: \xe9", "not UTF-8"),
        (rb'a: "\UFFFFFFFF"', "^f: "),
        ("a:\n\xa0\xa0b: 1".encode(), "line 2 has a no-break space"),
        ("a:\xa01".encode(), "line 1 has a no-break space"),
        (b"[" * 100 + b"]" * 100, "nested deeper than the limit of 64"),
        (b"a: " + b"[" * 5000, "nested deeper"),
        (b"&a [*a]", "nested deeper"),
        (b"#" * (2**20 + 1), "larger than the limit of 1 MiB"),
        (doubling("[X, X]"), "more than the limit of 100000 values"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_content_names_its_cause(data, cause):
    with pytest.raises(UsageError, match=cause):
        parse_documents(data, "f")


def test_merge_keys_do_not_multiply():
    assert parse_documents(doubling("{<<: [X, X]}"), "f")[0]["k39"] == {"x": 1}


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(UsageError, match="cannot read .*absent.yaml: No such file"):
        load_document(tmp_path / "absent.yaml")


@pytest.mark.parametrize(
    ("read", "message"),
    [
        (lambda f: f.sections("a")[0].get("count", int), r"a\[0\].count: expected a whole number"),
        (lambda f: f.text("flag"), "flag: expected text.*quotes"),
        (lambda f: f.text("absent"), "absent: is required"),
        (lambda f: f.section("flag"), "flag: expected keys and values"),
        (lambda f: f.only(["a", "flags"]), "flag: unknown key; did you mean flags"),
    ],
)
def test_a_wrong_value_names_its_key(read, message):
    with pytest.raises(UsageError, match=f"f.yaml: {message}"):
        read(fields("a: [{count: many}]\nflag: no"))


PIECES = [*"[]{}:,-?&*!|>'\"#%@ \n\t0a.", "!!int ", "!!bool ", "!!float ", "!!set ", "<<: ", "0x"]


@given(st.binary(max_size=50) | st.lists(st.sampled_from(PIECES)).map("".join).map(str.encode))
def test_any_bytes_give_documents_or_our_error(data):
    with contextlib.suppress(UsageError):
        assert isinstance(parse_documents(data, "f"), list)
