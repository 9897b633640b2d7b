"""The program's command line. It runs where a kubelet's folders are at their usual paths."""

import argparse
from pathlib import Path

from kubeletkit.internal.tasks import service
from kubeletkit.internal.tasks.program import log_to_stderr
from kubeletkit.machine.file import load
from kubeletkit.simdevices._server import Server


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m kubeletkit.simdevices")
    add = parser.add_argument
    add("--machine", metavar="FILE", required=True)
    add("--node-name", required=True)
    add("--kubeconfig", type=Path, required=True)
    add("--state", type=Path, required=True, help="the file that names the failed devices")
    add("--socket", type=Path, required=True, help="where to take requests")
    args = parser.parse_args()
    log_to_stderr()
    server = Server(load(args.machine).devices, args.node_name, args.state)
    service.run(server.running(args.kubeconfig, args.socket))


if __name__ == "__main__":
    main()
