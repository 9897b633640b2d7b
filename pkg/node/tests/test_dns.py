import pytest

from kubeletkit.node._dns import resolv_conf

CLUSTER = ["search ns.svc.example svc.example example", "nameserver 10.96.0.10", "options ndots:5"]
MACHINE = "# ours\nnameserver 192.0.2.53 # near\nsearch lan\noptions edns0 timeout:3\n"
INHERITED = ["search lan", "nameserver 192.0.2.53", "options edns0 timeout:3"]
NOWHERE = ["search .", "nameserver 127.0.0.1"]
WITH_HOST_NET = {"hostNetwork": True, "dnsPolicy": "ClusterFirstWithHostNet"}


def resolve(spec, inherited=None, servers=("10.96.0.10",)):
    pod = {"metadata": {"namespace": "ns"}, "spec": spec}
    text, warnings = resolv_conf(pod, servers, "example", inherited)
    return text.splitlines(), [reason for reason, _ in warnings]


@pytest.mark.parametrize(
    ("spec", "inherited", "lines"),
    [
        ({"dnsPolicy": "ClusterFirst"}, None, CLUSTER),
        ({"dnsPolicy": "Default"}, None, NOWHERE),
        ({"dnsPolicy": "ClusterFirst", "hostNetwork": True}, None, NOWHERE),
        ({"dnsPolicy": "ClusterFirst", "hostNetwork": True}, MACHINE, INHERITED),
        (WITH_HOST_NET, None, CLUSTER),
        ({"dnsPolicy": "None", "dnsConfig": {"nameservers": ["::1"]}}, MACHINE, ["nameserver ::1"]),
    ],
)
def test_the_policy_chooses_the_servers(spec, inherited, lines):
    assert resolve(spec, inherited) == (lines, [])


def test_a_pod_that_cannot_have_the_clusters_dns_is_told():
    assert resolve(WITH_HOST_NET, MACHINE) == (INHERITED, ["MissingClusterDNS"])
    assert resolve({}, servers=()) == (NOWHERE, ["MissingClusterDNS"])


def test_the_pods_own_settings_are_added_once_and_its_options_win():
    own = {
        "nameservers": ["10.96.0.10", "10.0.0.2"],
        "searches": ["example", "more"],
        "options": [{"name": "ndots", "value": "2"}, {"name": "rotate"}],
    }
    lines = [f"{CLUSTER[0]} more", CLUSTER[1], "nameserver 10.0.0.2", "options ndots:2 rotate"]
    assert resolve({"dnsConfig": own}) == (lines, [])


def test_a_fourth_server_is_left_out_with_a_warning():
    lines, reasons = resolve({"dnsConfig": {"nameservers": ["10.0.0.2", "10.0.0.3", "10.0.0.4"]}})
    assert (lines[-2], reasons) == ("nameserver 10.0.0.3", ["DNSConfigForming"])
