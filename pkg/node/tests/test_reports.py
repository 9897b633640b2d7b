"""`/pods` and `/metrics`."""

import json
import ssl

import aiohttp

from kubeletkit.deviceplugin import Device

from .harness import STATIC, WIDGET, Gadgets, condition, container, until


async def get(node, path):
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    tls.check_hostname = False
    pem = node.options.config.with_name("node.pem")
    tls.load_verify_locations(pem)
    tls.load_cert_chain(pem)
    async with aiohttp.ClientSession(raise_for_status=True) as session:
        response = await session.get(f"https://127.0.0.1:{node.port}{path}", ssl=tls)
        return await response.text()


async def samples(node, prefix):
    """Those that start with `prefix`, without it, and without histograms' buckets and sums."""
    lines = (line.rpartition(" ") for line in (await get(node, "/metrics")).splitlines())
    return {
        key.removeprefix(prefix): int(value)
        for key, _, value in lines
        if key.startswith(prefix) and not key.partition("{")[0].endswith(("_bucket", "_sum"))
    }


async def pending(node, name, reason):
    await until(lambda: condition(node.status(name), "PodResizePending").get("reason") == reason)


async def test_pods_lists_what_is_bound_to_the_node_even_if_rejected(node):
    await node.run("small")
    await node.rejected("large", container(cpu=9))
    listing = json.loads(await get(node, "/pods"))
    assert listing["kind"] == "PodList"
    assert sorted(pod["metadata"]["name"] for pod in listing["items"]) == ["large", "small"]


async def test_devices_and_admissions_are_counted(node):
    async with node.widgets(Device("w0")):
        await node.run("first", container(cpu=1, widgets=1))
        await node.rejected("second", container(widgets=1))
    await node.rejected("large", container(cpu=9))
    assert await samples(node, "kubelet_device_plugin_") == {
        f'registration_total{{resource_name="{WIDGET}"}}': 1,
        f'alloc_duration_seconds_count{{resource_name="{WIDGET}"}}': 1,
    }
    assert await samples(node, "kubelet_admission_rejections_total") == {
        '{reason="UnexpectedAdmissionError"}': 1,
        '{reason="OutOfcpu"}': 1,
    }
    assert await samples(node, "kubelet_pod_level_resources_admission_total") == {
        '{config_mode="container_level",qos_class="Guaranteed"}': 1
    }
    await node.held("first")
    assert await samples(node, "kubelet_pod_resources_endpoint_") == {
        'requests_total{server_api_version="v1"}': 1,
        'requests_get{server_api_version="v1"}': 1,
    }


async def test_claims_are_counted_while_they_are_prepared(node):
    async with node.serve(Gadgets()):
        node.create_with_claim("p")
        await node.phase("p", "Running")
        assert await samples(node, "dra_resource_claims_in_use") == {
            '{driver_name="<any>"}': 1,
            '{driver_name="gadgets.example.com"}': 1,
        }
        node.delete("p")
        await node.gone("p")
    assert await samples(node, "dra_resource_claims_in_use") == {'{driver_name="<any>"}': 0}
    calls = 'dra_grpc_operations_duration_seconds_count{driver_name="gadgets.example.com",'
    service = 'grpc_status_code="OK",method_name="/k8s.io.kubelet.pkg.apis.dra.v1.DRAPlugin/'
    assert await samples(node, calls + service) == {
        'NodePrepareResources"}': 1,
        'NodeUnprepareResources"}': 1,
    }
    assert await samples(node, 'dra_operations_duration_seconds_count{is_error="false",') == {
        'operation_name="PrepareResources"}': 1,
        'operation_name="UnprepareResources"}': 1,
    }


async def test_a_resize_is_counted_from_its_request_to_its_end(node):
    await node.run("p", container(cpu=1))
    await node.run("other", container(cpu=2), priority=5)
    node.change("other", container(cpu=9))
    await pending(node, "other", "Infeasible")
    node.change("p", container(cpu=3))
    await pending(node, "p", "Deferred")
    assert await samples(node, "kubelet_pod_pending_resizes") == {
        '{priority_bucket="medium",reason="infeasible"}': 1,
        '{priority_bucket="normal",reason="deferred"}': 1,
    }
    node.change("other", container(cpu=1))
    await until(lambda: node.main("p")["resources"]["limits"]["cpu"] == "3")
    await until(lambda: node.main("other")["resources"]["limits"]["cpu"] == "1")
    assert await samples(node, "kubelet_container_requested_resizes_total") == {
        f'{{operation="{operation}",requirement="{side}",resource="cpu"}}': count
        for operation, count in (("increase", 2), ("decrease", 1))
        for side in ("requests", "limits")
    }
    assert await samples(node, "kubelet_pod_deferred_") == {
        'accepted_resizes_total{retry_trigger="pod_resized"}': 1,
        'resize_duration_seconds_count{priority_bucket="normal",resolution="accepted"}': 1,
    }
    assert await samples(node, "kubelet_pod_in") == {
        'feasible_resizes_total{reason_detail="insufficient_node_allocatable"}': 1,
        "_progress_resizes": 0,
    }
    assert await samples(node, "kubelet_pod_resize_") == {
        'duration_milliseconds_count{success="true"}': 2
    }


async def test_pinning_and_alignment_are_counted(stopped_node):
    node = stopped_node
    await node.start(
        **STATIC,
        topologyManagerPolicy="single-numa-node",
        memoryManagerPolicy="Static",
        evictionHard={"memory.available": "100Mi"},
        reservedMemory=[{"numaNode": 0, "limits": {"memory": "100Mi"}}],
    )
    await node.run("pinned", container(cpu=2), container("shared", cpu="500m"))
    await node.rejected("wide", container(cpu=2))
    assert await samples(node, "kubelet_cpu_manager_") == {
        "pinning_requests_total": 1,
        "pinning_errors_total": 0,
        "exclusive_cpu_allocation_count": 2,
        "shared_pool_size_millicores": 1000,
        'allocation_per_numa{numa_node="1"}': 2,
    }
    assert await samples(node, "kubelet_memory_manager_pinning_") == {
        "requests_total": 2,
        "errors_total": 0,
    }
    assert await samples(node, "kubelet_topology_manager_admission_") == {
        "requests_total": 2,
        "errors_total": 1,
        "duration_ms_count": 2,
    }
    aligned = await samples(node, "kubelet_container_aligned_compute_resources_")
    assert {series: count for series, count in aligned.items() if count} == {
        'count{boundary="numa_node",scope="container"}': 2,
        'count{boundary="uncore_cache",scope="container"}': 1,
        'failure_count{boundary="numa_node",scope="container"}': 1,
    }
    assert (await get(node, "/metrics")).count("# TYPE kubelet_container_aligned_") == 2
