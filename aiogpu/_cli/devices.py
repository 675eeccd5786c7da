"""`aiogpu devices`."""

import argparse
import json
from dataclasses import asdict
from typing import Any

from rich.table import Column, Table

from aiogpu._backends import discovery
from aiogpu._backends.info import DeviceInfo
from aiogpu._backends.registry import BACKENDS
from aiogpu._cli import output


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="all details, as a JSON list")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> bool:
    found = discovery.discover(BACKENDS)
    devices = discovery.labelled(found.devices)
    if options.json:
        output.line(json.dumps([_details(*device) for device in devices], indent=2))
        return True
    if devices:
        output.console().print(_table(devices))
    for backend, why in found.problems.items():
        output.line(f"{backend}: {why}.", stderr=True)
    return True


def _table(devices: list[tuple[str, DeviceInfo]]) -> Table:
    table = Table(
        Column("selector", no_wrap=True),
        Column("name", overflow="fold"),
        Column("kind", no_wrap=True),
        Column("memory", justify="right", no_wrap=True),
        Column("driver", overflow="fold"),
        box=None,
        pad_edge=False,
    )
    for selector, info in devices:
        table.add_row(selector, info.name, info.kind, output.size(info.memory), info.driver)
    return table


def _details(selector: str, info: DeviceInfo) -> dict[str, Any]:
    return {
        "selector": selector,
        "backend": info.backend,
        "name": info.name,
        "kind": info.kind,
        "uuid": info.uuid,
        "memory": info.memory,
        "driver": info.driver,
        "limits": asdict(info.limits),
        "features": sorted(info.features),
    }
