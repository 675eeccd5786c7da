"""A Ray cluster for trying the examples: it binds loopback and calls no other address.

On a cluster of your own none of this is needed: call `ray.init()` and use the examples' classes.
"""

import argparse
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import ray

ENVIRONMENT = {
    # Despite its name this holds on Linux too. Without it Ray binds every interface, and finds its
    # own address by connecting a socket to a public DNS server.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_DATA_USAGE_DISABLED": "1",
}


def parse_arguments(description: str | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--device", help="opencl, vulkan or cuda; Ray picks the card")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--gpus", type=int, help="GPUs to tell Ray of, instead of those it finds")
    return parser.parse_args()


@contextmanager
def local_cluster(workers: int, gpus: int | None) -> Iterator[float]:
    """Gives the `num_gpus` for each worker: 1, a share of a card, or 0 if there is no GPU."""

    def keep_grpc_on_loopback() -> None:
        """Runs first in each worker. A Serve replica would listen on every interface."""
        from ray._common import tls_utils

        add_port = tls_utils.add_port_to_grpc_server

        def add_loopback_port(server: Any, address: str) -> Any:
            return add_port(server, address.replace("[::]", "127.0.0.1"))

        tls_utils.add_port_to_grpc_server = add_loopback_port

    # Ray has no options for what is patched here. If it renames any of it, the patch raises.
    with (
        mock.patch.dict(os.environ, ENVIRONMENT),
        # This process has read the first of those variables already.
        mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        # With the dashboard and usage statistics both off, Ray still starts its API server, which
        # asks the clouds' metadata addresses where it is running.
        mock.patch("ray._private.node.Node.start_api_server"),
    ):
        ray.init(
            address="local",
            include_dashboard=False,
            num_cpus=workers + 1,
            num_gpus=gpus,
            resources={"TPU": 0},  # describing a TPU also takes a metadata address
            object_store_memory=200 << 20,
            runtime_env={"worker_process_setup_hook": keep_grpc_on_loopback},
        )
        try:
            cards = int(ray.cluster_resources().get("GPU", 0))
            sharing = -(-workers // cards) if cards else 0
            yield 100 // sharing / 100 if sharing else 0
        finally:
            ray.shutdown()
