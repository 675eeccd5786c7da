"""Prometheus metrics. With PROMETHEUS_MULTIPROC_DIR set, any worker reports the sum of all."""

import os

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    generate_latest,
    multiprocess,
)

SHARED = "PROMETHEUS_MULTIPROC_DIR" in os.environ


class Metrics:
    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        self.requests = Counter(
            "service_requests", "Filter requests, by status", ["status"], registry=registry
        )
        self.seconds = Histogram(
            "service_step_seconds", "Time in each step of a request", ["step"], registry=registry
        )
        self.under_way = Gauge(
            "service_requests_under_way",
            "Requests that were admitted and are not answered yet",
            registry=registry,
            multiprocess_mode="livesum",
        )
        self.device_bytes = Gauge(
            "service_device_bytes",
            "Device memory in use or pooled, as of the latest request",
            registry=registry,
            multiprocess_mode="livesum",
        )

    def render(self) -> bytes:
        if not SHARED:
            return generate_latest(self._registry)
        everyone = CollectorRegistry()
        multiprocess.MultiProcessCollector(everyone)
        return generate_latest(everyone)

    def close(self) -> None:
        if SHARED:
            multiprocess.mark_process_dead(os.getpid())
