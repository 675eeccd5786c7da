"""Serves image filters from a GPU. SERVICE_* variables set its limits; see settings.py."""

import argparse
import contextlib
import os
import tempfile

import uvicorn

from .settings import Settings


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m examples.service", description=__doc__)
    parser.add_argument("--device", help="a selector, such as opencl, cuda or vulkan:1")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--workers", type=int, default=1, help="processes; each opens the device")
    arguments = parser.parse_args()
    try:
        settings = Settings.from_environment()
    except ValueError as error:
        parser.error(str(error))
    if arguments.device:
        os.environ["AIOGPU_DEVICE"] = arguments.device
    with contextlib.ExitStack() as stack:
        if arguments.workers > 1 and "PROMETHEUS_MULTIPROC_DIR" not in os.environ:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="service-metrics-"))
            os.environ["PROMETHEUS_MULTIPROC_DIR"] = folder
        uvicorn.run(
            f"{__package__}.app:create_app",
            factory=True,
            host=arguments.host,
            port=arguments.port,
            workers=arguments.workers,
            lifespan="on",
            timeout_graceful_shutdown=int(settings.deadline) + 1,
        )


if __name__ == "__main__":
    main()
