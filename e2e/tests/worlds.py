"""Small clusters within one control plane, as API objects alone, by hand or at random.

A world has its own nodes, driver and class, and one pod that can go only to those nodes.
"""

import random
import uuid

from kubeletkit.internal.kube import url

DRA = "resource.k8s.io/v1"
SPACE = "default"


def device(name, capacity=None, consumes=None, fields=None, **attributes):
    kinds = {bool: "bool", int: "int", str: "string"}
    found = {
        "name": name,
        "attributes": {
            key: {"version" if key == "firmware" else kinds[type(value)]: value}
            for key, value in attributes.items()
        },
        "capacity": {
            key: size if isinstance(size, dict) else {"value": size}
            for key, size in (capacity or {}).items()
        },
    }
    if consumes:
        counters = {"memory": {"value": consumes}}
        found["consumesCounters"] = [{"counterSet": "card", "counters": counters}]
    return found | (fields or {})


class World:
    def __init__(self, name, nodes=1):
        self.name, self.driver = name, f"{name}.example.com"
        self.nodes = [f"{name}-{n}" for n in range(nodes)]
        self.objects = []  # (collection's path, object, status)
        self.spec = {"resourceClaims": []}
        self.slices, self.limits = [], {}
        self.minor = 34
        self.device_class = {"selectors": [self.selector(f'device.driver == "{self.driver}"')]}
        self.add("deviceclasses", name, self.device_class)
        self.node_specs = [{} for _ in self.nodes]
        self.allocatable = {"cpu": "8", "memory": "8Gi", "pods": "10"}
        for node, spec in zip(self.nodes, self.node_specs, strict=True):
            self.add("nodes", node, spec, api="v1")["status"] = {"capacity": self.allocatable}

    def add(self, resource, name, spec, status=None, api=DRA):
        namespaced = resource in ("pods", "resourceclaims", "resourceclaimtemplates")
        obj = {"metadata": {"name": name, "labels": {"world": self.name}}, "spec": spec}
        self.objects.append((url(resource, SPACE if namespaced else None, api=api), obj, status))
        return obj

    def selector(self, text):
        """In `text`, `$a` and `$c` stand for the attributes and capacities of the driver."""
        for short, kind in (("$a", "attributes"), ("$c", "capacity")):
            text = text.replace(short, f'device.{kind}["{self.driver}"]')
        return {"cel": {"expression": text}}

    def publish(self, *devices, node=0, slices=1, counter=None):
        """One more slice of the node's pool, or with `node=None` of a pool on the network."""
        pool = f"{self.name}-net" if node is None else self.nodes[node]
        here = {"key": "world", "operator": "In", "values": [self.name]}
        spec = {"driver": self.driver}
        spec["pool"] = {"name": pool, "generation": 1, "resourceSliceCount": slices}
        if node is None:
            spec["nodeSelector"] = {"nodeSelectorTerms": [{"matchExpressions": [here]}]}
        else:
            spec["nodeName"] = pool
        if counter:
            sets = {
                "sharedCounters": [{"name": "card", "counters": {"memory": {"value": counter}}}]
            }
            if self.minor < 35:
                spec |= sets
            else:  # Counters then need a slice of their own.
                spec["pool"]["resourceSliceCount"] += 1
                self.add("resourceslices", f"{pool}-counters", spec | sets)
        self.slices.append(spec | {"devices": devices})
        self.add("resourceslices", f"{pool}-{len(self.objects)}", self.slices[-1])
        return pool

    def hold(self, pool, name, share=None, admin=False):
        """Another claim, which already has the device."""
        result = {"request": "r", "driver": self.driver, "pool": pool, "device": name}
        request = {"deviceClassName": self.name}
        if share is not None:
            result |= {"shareID": str(uuid.uuid4()), "consumedCapacity": share}
        if admin:
            result["adminAccess"] = request["adminAccess"] = True
        holder = f"{self.name}-holder-{len(self.objects)}"
        spec = {"devices": {"requests": [{"name": "r", "exactly": request}]}}
        self.add("resourceclaims", holder, spec, {"allocation": {"devices": {"results": [result]}}})
        return holder

    def ask(self, selector=None, **fields):
        selectors = [self.selector(selector)] if selector else []
        return {"deviceClassName": self.name, "selectors": selectors} | fields

    def claim(self, *asks, constraints=()):
        """A claim of the pod. A list among `asks` gives alternatives."""
        requests = [
            {"name": f"r{n}", "firstAvailable": [{"name": f"s{m}"} | s for m, s in enumerate(ask)]}
            if isinstance(ask, list)
            else {"name": f"r{n}", "exactly": ask}
            for n, ask in enumerate(asks)
        ]
        name = f"{self.name}-claim-{len(self.spec['resourceClaims'])}"
        self.add(
            "resourceclaims", name, {"devices": {"requests": requests, "constraints": constraints}}
        )
        self.spec["resourceClaims"].append({"name": name, "resourceClaimName": name})

    def taint_rule(self, pool, name):
        taint = {"key": "drain", "effect": "NoSchedule"}
        if self.minor == 36:  # Any rule crashes this scheduler, so the driver sets the taint.
            for spec in self.slices:
                for each in spec["devices"]:
                    if (spec["pool"]["name"], each["name"]) == (pool, name):
                        each["taints"] = [taint]
            return
        selector = {"driver": self.driver, "pool": pool, "device": name}
        spec = {"deviceSelector": selector, "taint": taint}
        version = "v1alpha3" if self.minor < 36 else "v1"
        self.add("devicetaintrules", f"{pool}-{name}", spec, api=f"resource.k8s.io/{version}")

    @property
    def pod(self):
        container = {"name": "c", "image": "kubeletkit.invalid/host"}
        # Nothing reports for these nodes, so they are tainted as not ready.
        states = ("not-ready", "unreachable")
        spec = {
            "containers": [container | {"resources": {"limits": self.limits}}],
            "nodeSelector": {"world": self.name},
            "tolerations": [
                {"key": f"node.kubernetes.io/{s}", "operator": "Exists"} for s in states
            ],
        }
        metadata = {"name": self.name, "namespace": SPACE, "labels": {"world": self.name}}
        return {"metadata": metadata, "spec": spec | self.spec}

    async def create(self, client):
        """Everything but the pod."""
        for path, obj, status in self.objects:
            await client.create(path, obj)
            if status:
                await client.patch(f"{path}/{obj['metadata']['name']}/status", {"status": status})


SELECTORS = [
    '$a.model == "a100"',
    '$a.model in ["h100", "l4"]',
    '$a.model.upperAscii().startsWith("A") || $a.numa > 0',
    '$a.model.matches("^[ah]1") && !($a.index % 2 == 1)',
    '$a.model == "b200"',
    '$a.numa == "0"',
    "$a.numa != 1 && $a.index < 2.5",
    '$a.model.split("1")[0].size() == 1',
    '$c.memory.compareTo(quantity("40Gi")) >= 0',
    '$c.memory.add(quantity("1Gi")).isGreaterThan(quantity("41Gi"))',
    '$c.memory == quantity("81920Mi")',
    '$a.firmware.isGreaterThan(semver("1.2.0-rc.2"))',
    '$a.firmware.major() == 1 && $a.firmware != semver("1.10.0")',
    '$a.firmware == "1.2.0"',
    '$a.firmware != "1.2.0"',
    '$a.model.isLessThan(semver("2.0.0"))',
    "$a.ecc",
    "$a.ecc || $a.index >= 0",
    "has($a.ecc) && $a.ecc",
    '"ecc" in $a ? !$a.ecc : true',
    "$a.?ecc.orValue(false)",
    '$a[?"ecc"].hasValue()',
    "$a.?numa.optMap(n, n + 1).orValue(0) == 1",
    'cel.bind(gpu, $a, gpu.numa == 0 && gpu.model != "l4")',
    '$a.exists(key, key == "ecc")',
    'size(device.attributes["other.example.com"]) == 0',
    '["a1", "l"].exists(p, $a.model.startsWith(p))',
    'sets.contains(["a100", "l4"], [string($a.model)])',
    "device.allowMultipleAllocations",
    '$a.model.find("[0-9]+") == "100"',  # One that `explain` cannot evaluate.
]


def random_world(seed, minor):
    dice = random.Random(seed)
    world = World(f"w{seed}", dice.choice([1, 1, 2]))
    world.minor = minor
    kind = dice.choice(["plain", "plain", "plain", "partitions", "shared"])

    def chance(percent):
        return dice.random() * 100 < percent

    def make(index):
        attributes = {"index": index, "numa": dice.randrange(2)}
        attributes["model"] = dice.choice(["a100", "a100", "h100", "l4"])
        attributes["firmware"] = dice.choice(["1.2.0", "1.10.0", "1.2.0-rc.10", "1.2.0-rc.1"])
        if chance(60):
            attributes["ecc"] = chance(70)
        capacity, fields = {"memory": dice.choice(["24Gi", "40Gi", "80Gi"])}, {}
        if chance(12):
            effect = dice.choice(["NoSchedule", "NoExecute"])
            fields["taints"] = [{"key": "broken", "value": "fan", "effect": effect}]
        if kind == "shared":
            policy = dice.choice([
                {"default": "8Gi", "validRange": {"min": "8Gi", "step": "8Gi", "max": "24Gi"}},
                {"default": "4Gi", "validValues": ["4Gi", "16Gi"]},
                None,
            ])  # fmt: skip
            capacity = {"memory": {"value": capacity["memory"], "requestPolicy": policy}}
            fields["allowMultipleAllocations"] = True
        consumes = dice.choice(["2Gi", "4Gi", "8Gi"]) if kind == "partitions" else None
        return device(f"d{index}", capacity, consumes, fields, **attributes)

    divided = kind != "partitions" and chance(10)
    places = [*range(len(world.nodes)), *[None] * chance(15)]
    for node in places if chance(96) else ():
        devices = [make(index) for index in range(dice.randint(2, 6))]
        slices = 2 if divided else 1
        counter = "8Gi" if kind == "partitions" else None
        pool = world.publish(*devices, node=node, slices=slices, counter=counter)
        if slices == 2 and chance(35):
            world.publish(make(dice.choice([0, 9])), node=node, slices=2)
        for each in devices[: 1 if kind == "partitions" else None]:
            if chance(60 if kind != "plain" else 25):
                share = {"memory": dice.choice(["8Gi", "16Gi", "24Gi"])}
                admin = kind != "shared" and chance(15)
                world.hold(pool, each["name"], share if kind == "shared" else None, admin)
            if chance(4):
                world.taint_rule(pool, each["name"])
    if chance(5):
        world.node_specs[0]["taints"] = [{"key": "team", "effect": "NoSchedule"}]

    # Some requests crash a scheduler: 1.34, for a request's Nth device from a slice with fewer than
    # N, and 1.35, for all devices where they have counters.
    sizes = [len(spec["devices"]) for spec in world.slices]
    several = kind == "shared" or len(sizes) > len(world.nodes)
    most = min(sizes, default=3) if minor == 34 and several else 3
    may_want_all = {34: len(sizes) <= len(world.nodes), 35: kind != "partitions"}.get(minor, True)

    def ask(alternative=False):
        fields = {"count": min(most, dice.choice([1, 1, 1, 2, 2, 3]))}
        if may_want_all and chance(60 if divided else 10):
            fields = {"allocationMode": "All"}
        elif chance(1.5):
            fields = {"count": 33}
        if chance(2):
            fields["deviceClassName"] = "absent"
        if chance(20):
            fields["tolerations"] = [dice.choice([
                {"operator": "Exists"},
                {"key": "broken", "value": "fan", "effect": "NoSchedule"},
                {"key": "broken", "value": "pump"},
            ])]  # fmt: skip
        if chance(80 if kind == "shared" else 8):
            fields["capacity"] = {
                "requests": {"memory": dice.choice(["3Gi", "12Gi", "17Gi", "30Gi"])}
            }
        if not alternative and chance(8):
            fields["adminAccess"] = True
        return world.ask(dice.choice(SELECTORS) if chance(45) else None, **fields)

    for _ in range(dice.choice([1, 1, 1, 1, 2])):
        asks = [
            [ask(True), ask(True)] if chance(15) else ask() for _ in range(dice.choice([1, 1, 2]))
        ]
        rule = dice.choice(["matchAttribute", "distinctAttribute"])
        constraint = {rule: f"{world.driver}/{dice.choice(['numa', 'model', 'ecc'])}"}
        constraint["requests"] = ["r0"] * chance(20)
        world.claim(*asks, constraints=[constraint] * chance(30))
    return world
