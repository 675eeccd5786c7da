"""How to install a package on the Linux distribution at hand."""

import platform
from collections.abc import Mapping

# By the names in os-release.
_COMMANDS = {
    "debian": "apt install",
    "fedora": "dnf install",
    "arch": "pacman -S",
    "suse": "zypper install",
    "alpine": "apk add",
}
_ALIASES = {"ubuntu": "debian", "rhel": "fedora", "opensuse": "suse"}


def with_command(what: str, packages: Mapping[str, str]) -> str:
    """`what`, then the command that installs it, if `packages` has this distribution's names."""
    try:
        release = platform.freedesktop_os_release()
    except (OSError, ValueError):
        return what
    for name in f"{release.get('ID', '')} {release.get('ID_LIKE', '')}".split():
        if (family := _ALIASES.get(name, name)) in packages:
            return f"{what} (`{_COMMANDS[family]} {packages[family]}`)"
    return what
