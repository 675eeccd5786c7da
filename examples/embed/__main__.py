"""Serves sentence embeddings from a GPU, at POST /embed."""

import argparse

import uvicorn

from .app import create_app
from .model import DEFAULT


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m examples.embed", description=__doc__)
    parser.add_argument("--model", default=DEFAULT, help="a name on the hub, or a folder")
    parser.add_argument("--device", help="a selector, such as opencl, cuda or vulkan:1")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000)
    options = parser.parse_args()
    app = create_app(options.model, options.device)
    uvicorn.run(app, host=options.host, port=options.port, lifespan="on")


if __name__ == "__main__":
    main()
