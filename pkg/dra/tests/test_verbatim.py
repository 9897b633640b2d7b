from kubeletkit.dra._verbatim import patched


def field(number, *parts):
    content = b"".join(parts)
    return bytes([number << 3 | 2, len(content)]) + content


def encoded(version, *finalizers):
    metadata = field(
        1, field(6, version), *(field(14, each) for each in finalizers), field(1, b"c")
    )
    return b"k8s\0" + field(2, metadata, field(2, b'{"b": 1,  "a": 2}')) + field(1, b"type")


def test_only_the_finalizer_and_the_precondition_change():
    patch = {"metadata": {"resourceVersion": "7", "finalizers": ["y"]}}
    assert patched(encoded(b"9", b"x", b"y"), patch) == encoded(b"7", b"y")


def test_new_reservations_leave_the_allocation_as_it_is():
    def claim(uid):
        status = field(3, field(2, field(3, b"pods"), field(5, uid)), field(1, b'{"a": 1}'))
        return b"k8s\0" + field(2, field(1, field(6, b"7")), status)

    status = {"reservedFor": [{"resource": "pods", "uid": "new"}]}
    patch = {"metadata": {"resourceVersion": "7"}, "status": status}
    assert patched(claim(b"old"), patch) == claim(b"new")


def test_a_devices_status_is_encoded_and_anothers_data_keeps_its_spaces():
    def claim(*devices):
        status = field(3, *(field(4, *device) for device in devices), field(1, b'{"a": 1}'))
        return b"k8s\0" + field(2, field(1, field(6, b"7")), status)

    theirs = [field(1, b"them"), field(5, field(1, b'{"b":  2}'))]
    condition = field(4, field(1, b"Ready"), field(4, b"\x08\x3c"))
    ours = [field(1, b"us"), condition, field(6, field(2, b"::1/128"))]
    conditions = [{"type": "Ready", "lastTransitionTime": "1970-01-01T00:01:00Z"}]
    devices = [
        {"driver": "them", "data": {"b": 2}},
        {"driver": "us", "conditions": conditions, "networkData": {"ips": ["::1/128"]}},
    ]
    patch = {"metadata": {"resourceVersion": "7"}, "status": {"devices": devices}}
    assert patched(claim(theirs), patch) == claim(theirs, ours)
