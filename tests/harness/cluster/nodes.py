"""A Ray cluster on loopback, as a script, so that nothing of Ray's lives in the tests' process.

It takes each node's settings as JSON, with TMPDIR and RAY_AUTH_TOKEN set, and prints its addresses. A line on
standard input kills the node of that number once it runs a candidate, and the input's end stops the rest.
"""

import json
import os
import sys
import time
from contextlib import suppress

os.environ.update(
    RAY_USAGE_STATS_ENABLED="0",
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # on Linux too, this keeps every node on 127.0.0.1
)

import psutil
from ray._common.network_utils import find_free_port
from ray._private.node import Node
from ray.cluster_utils import Cluster

# Even with the dashboard and usage statistics off, this process asks cloud metadata addresses where it is.
Node.start_api_server = lambda *arguments, **options: None
QUICK = {
    "health_check_initial_delay_ms": 0,
    "health_check_period_ms": 500,
    "enable_metrics_collection": False,
    "prestart_worker_first_driver": False,
    "enable_worker_prestart": False,
}


def family(node):
    """With the harness's processes, as when the power fails."""
    parents = [psutil.Process(info.process.pid) for infos in node.all_processes.values() for info in infos]
    return [each for parent in parents for each in (parent, *parent.children(recursive=True))]


def runs_a_candidate(node):
    """The candidates of the tests give their process this name."""
    with suppress(psutil.NoSuchProcess):
        return any(process.name() == "candidate" for process in family(node))


def kill(processes):
    for stop in (psutil.Process.suspend, psutil.Process.kill):
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                stop(process)


def main(head, *others):
    port = find_free_port()
    cluster = Cluster()
    common = {"node_ip_address": "127.0.0.1", "include_dashboard": False, "include_log_monitor": False}
    own = {"no_monitor": True, "ray_client_server_port": port, "_system_config": QUICK}
    try:
        nodes = [cluster.add_node(**common, **own, **json.loads(head))]
        nodes += [cluster.add_node(**common, **json.loads(other)) for other in others]
        print(json.dumps({"direct": cluster.address, "client": f"ray://127.0.0.1:{port}"}), flush=True)
        for line in sys.stdin:
            deadline = time.monotonic() + 120
            while not runs_a_candidate(nodes[int(line)]):
                assert time.monotonic() < deadline
                time.sleep(0.2)
            kill(family(nodes[int(line)]))
            print(flush=True)
    finally:
        kill(psutil.Process().children(recursive=True))


if __name__ == "__main__":
    main(*sys.argv[1:])
    os._exit(0)
