"""The controller's command line."""

import argparse
from pathlib import Path

from kubeletkit.dra.controller import Gates, running_controller
from kubeletkit.internal.tasks.service import run


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m kubeletkit.dra.controller",
        description="Stands in for the resourceclaim-controller of kube-controller-manager.",
    )
    add = parser.add_argument
    add("--kubeconfig", type=Path, required=True)
    add("--groups", action="store_true", help="GenericWorkload is on")
    add("--group-claims", action="store_true", help="DRAWorkloadResourceClaims is on")
    add("--no-admin-access", action="store_true", help="DRAAdminAccess is off")
    args = parser.parse_args()
    if args.group_claims and not args.groups:
        parser.error("--group-claims needs --groups")
    gates = Gates(args.groups, args.group_claims, not args.no_admin_access)
    run(running_controller(args.kubeconfig, gates))


if __name__ == "__main__":
    main()
