"""A Ray cluster on loopback, with a head node and two worker nodes, that contacts no other host."""

import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil


@dataclass
class Cluster:
    address: str
    environment: dict
    """The environment variables for commands that connect to the cluster."""
    process: psutil.Process

    def list_processes(self):
        return self.process.children(recursive=True)

    def get_listening_addresses(self):
        addresses = set()
        for process in self.list_processes():
            with suppress(psutil.NoSuchProcess):
                sockets = process.net_connections()
                addresses |= {socket.laddr.ip for socket in sockets if socket.status == psutil.CONN_LISTEN}
        return addresses


@contextmanager
def start_ray_cluster():
    for _ in range(4):  # Ray's node startup timeout is fixed at 30 s, which a loaded machine can exceed.
        with _try_start_cluster() as cluster:
            if cluster.address:
                yield cluster
                return
    raise TimeoutError("Ray did not start in 4 attempts.")


@contextmanager
def _try_start_cluster():
    with tempfile.TemporaryDirectory(prefix="ray-") as home:  # Unix socket paths must be short.
        # Without this file, Ray queries three cloud metadata services, even with usage reports disabled.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        environment = {
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_AUTH_MODE": "token",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "none",  # Otherwise Ray sends one report that reports are disabled.
            # Makes Ray bind to loopback instead of detecting its address from a route to a public IP.
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_gcs_server_port_wait_time_s": "300",
            "RAY_DASHBOARD_STARTUP_TIMEOUT_S": "300",
            "RAY_agent_register_timeout_ms": "300000",
            "RAY_worker_register_timeout_seconds": "300",
            # On a loaded machine, Ray would otherwise declare a slow node dead or kill a worker, and retry its cell.
            "RAY_health_check_timeout_ms": "300000",
            "RAY_grpc_keepalive_timeout_ms": "300000",
            "RAY_grpc_client_keepalive_timeout_ms": "300000",
            "RAY_gcs_rpc_server_reconnect_timeout_s": "300",
            "RAY_gcs_server_request_timeout_seconds": "300",
            "RAY_py_gcs_connect_timeout_s": "300",
            "RAY_raylet_start_wait_time_s": "300",
            "RAY_memory_monitor_refresh_ms": "0",
        }
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with psutil.Popen([sys.executable, "-P", __file__], env=os.environ | environment, **pipes) as process:
            cluster = Cluster(process.stdout.readline().strip(), environment, process)
            try:
                yield cluster
            finally:
                children = cluster.list_processes() if cluster.address else []
                process.stdin.close()
                psutil.wait_procs([process], 60)
                for child in [*children, process]:
                    with suppress(psutil.NoSuchProcess):
                        child.kill()


if __name__ == "__main__":
    from ray.cluster_utils import Cluster as RayCluster

    # An explicit TPU count disables Ray's TPU detection.
    node = {"node_ip_address": "127.0.0.1", "resources": {"TPU": 0}, "object_store_memory": 80 * 2**20}
    nodes = RayCluster(True, head_node_args=node | {"num_cpus": 0, "include_dashboard": False, "no_monitor": True})
    for _ in range(2):
        nodes.add_node(num_cpus=1, **node)
    print(nodes.address, flush=True)
    sys.stdin.read()
