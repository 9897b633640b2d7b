import re
import textwrap

import pytest
from rich.cells import cell_len

from kubeletkit.cli._resources_map import Slot, draw
from kubeletkit.podresources import Container, Device, Memory, Pod, Resources
from kubeletkit.podresources.numa import Cpu
from kubeletkit.podresources.report import Report

GI = 2**30


def cpus(nodes, cores_a_node, cores_a_cache):
    cores = nodes * cores_a_node
    places = ((cpu, cpu % cores) for cpu in range(2 * cores))
    return tuple(Cpu(c, core // cores_a_node, 0, core, core // cores_a_cache) for c, core in places)


def pod(name, **held):
    return Pod(name, "ml", (Container("main", **held),))


GPUS = Device("e.io/gpu", "gpu10", (1,)), Device("e.io/gpu", "gpu9", (1,))
SMALL = Report(
    (
        pod("train", devices=GPUS[:1], cpus=frozenset({1, 9, 4})),
        pod("db", memory=(Memory("memory", 10 * GI, (0, 1)),)),
    ),
    Resources(GPUS, frozenset(range(1, 16)), tuple(Memory("memory", 8 * GI, (n,)) for n in (0, 1))),
    cpus(2, 4, 2),
)


@pytest.fixture
def drawn(capsys, monkeypatch):
    for name in ("FORCE_COLOR", "NO_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)

    def run(report, *slots, **env):
        for name, value in ({"COLUMNS": "80", "TERM": "xterm-256color"} | env).items():
            monkeypatch.setenv(name, value)
        draw("n", report, slots)
        return capsys.readouterr().out

    return run


def test_a_pipe_gets_the_whole_picture_in_letters(drawn):
    link = Slot((0,), "d.io", "link", "shared", ("ml/db", "ml/train"))
    assert drawn(SMALL, link) == textwrap.dedent(
        """\
        n: 16 CPUs on 8 cores
        ╭─ NUMA 0 socket 0 ────────────────────╮╭─ NUMA 1 socket 0 ────────────────────╮
        │ cpu                      5 of 7 free ││ cpu                      7 of 8 free │
        │    0 #· BB│·· ··│                    ││    4 B· ··│·· ··│                    │
        │ memory                 0 of 8Gi free ││ memory               6Gi of 8Gi free │
        │   AAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA ││   AAAAAAAAA························· │
        │ d.io                     1 of 1 free ││ e.io/gpu                 1 of 2 free │
        │   AB· link                           ││   · gpu9   B gpu10                   │
        ╰──────────────────────────────────────╯╰──────────────────────────────────────╯
         A ml/db     1 d.io, 10Gi memory
         B ml/train  3 cpu, 1 e.io/gpu, 1 d.io
         │ end of a cache  # reserved  · free
        """
    )


def test_colour_adds_nothing_to_the_text_and_no_color_turns_it_off(drawn):
    plain, coloured = drawn(SMALL), drawn(SMALL, FORCE_COLOR="1")
    assert len(set(re.findall(r"48;5;\d+", coloured))) == 2
    assert re.sub(r"\x1b\[[\d;]*m", "", coloured) == plain
    assert ";5;" not in drawn(SMALL, FORCE_COLOR="1", NO_COLOR="1")


@pytest.mark.parametrize("columns", [40, 80, 200])
def test_512_cpus_of_256_pods_fit_and_each_pod_has_a_mark_of_its_own(drawn, columns):
    pods = tuple(pod(f"p{n}", cpus=frozenset({n, n + 256})) for n in range(256))
    many = tuple(Device("e.io/kvm", str(n)) for n in range(5000))
    report = Report(pods, Resources(many, frozenset(range(512))), cpus(8, 32, 8))
    text = drawn(report, COLUMNS=str(columns))
    assert max(map(cell_len, text.splitlines())) <= columns
    marks = re.findall(r"(?m)^ (\w+) ml/p", text)
    assert len(set(marks)) == 256
    assert all(text.count(mark * 2) == 1 for mark in marks)
    assert "5000 of 5000 free" in text


def test_names_stay_text_and_inside_their_box(drawn):
    odd = "\x1b[2J[red]:smile:漢\n"
    text = drawn(None, Slot((), odd * 9, odd * 9, "held", (odd,)), Slot(None, "d", odd, "tainted"))
    assert "\x1b" not in text
    assert r"\x1b[2J[red]:smile:漢\n" in text
    assert {cell_len(line) for line in text.splitlines() if line.startswith("│")} == {80}


def test_without_the_static_policy_cpus_are_shared(drawn):
    assert "8 shared" in drawn(Report((), Resources(), cpus(1, 4, 4)))
