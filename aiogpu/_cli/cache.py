"""`aiogpu cache info` and `aiogpu cache clear`."""

import argparse

from aiogpu._building.cache import cache_info, clear_cache
from aiogpu._cli import output


def configure(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(required=True, metavar="ACTION")
    for name, run, summary in (
        ("info", info, "show the cache's folder, size and limit"),
        ("clear", clear, "delete the cache's entries, and no other file"),
    ):
        action = actions.add_parser(name, help=summary, description=summary)
        add_directory_option(action)
        action.set_defaults(run=run)


def add_directory_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--cache-dir", metavar="DIR", help="default: AIOGPU_CACHE_DIR, else the user's cache folder"
    )


def info(options: argparse.Namespace) -> bool:
    cache = cache_info(options.cache_dir)
    output.line(f"folder   {cache.directory}")
    output.line(f"entries  {cache.entries:,}")
    output.line(f"size     {output.size(cache.size)}")
    output.line(f"limit    {output.size(cache.limit) if cache.limit else '0 (the cache is off)'}")
    return True


def clear(options: argparse.Namespace) -> bool:
    before = cache_info(options.cache_dir)
    gone = clear_cache(options.cache_dir)
    entries = output.count(gone.entries, "entry", "entries")
    output.line(f"Deleted {entries} ({output.size(gone.size)}) from {gone.directory}")
    # Either count alone could be the work of another process that shares the cache.
    if gone.entries < before.entries and cache_info(options.cache_dir).entries:
        output.error("some entries could not be deleted; check the folder's permissions")
        return False
    return True
