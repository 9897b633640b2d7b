from kubeletkit.dra.controller._verbatim import without_finalizer


def field(number, *parts):
    content = b"".join(parts)
    return bytes([number << 3 | 2, len(content)]) + content


def encoded(version, *finalizers):
    metadata = field(
        1, field(6, version), *(field(14, each) for each in finalizers), field(1, b"c")
    )
    return b"k8s\0" + field(2, metadata, field(2, b'{"b": 1,  "a": 2}')) + field(1, b"type")


def test_only_the_finalizer_and_the_precondition_change():
    assert without_finalizer(encoded(b"9", b"x", b"y"), "7", "x") == encoded(b"7", b"y")
