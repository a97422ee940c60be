"""Which network interface and address reach the other machines. It imports no torch.

Gloo and torch's launcher use the address that the host's name resolves to. NCCL does not, so on a cluster that was
set up for NCCL that address may be a loopback one, or on a network that the other machines cannot reach.
"""

import contextlib
import ipaddress
import os
import socket
import sys
from pathlib import Path

import psutil

LOOPBACK_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"
GLOO_INTERFACE = "GLOO_SOCKET_IFNAME"
NCCL_INTERFACE = "NCCL_SOCKET_IFNAME"
NCCL_REMEDY = (
    "Try NCCL_P2P_DISABLE=1 and then NCCL_IB_DISABLE=1, and name the network's interface in NCCL_SOCKET_IFNAME. "
    "NCCL_DEBUG=INFO says more."
)
GLOO_REMEDY = "Name the network's interface in GLOO_SOCKET_IFNAME, and check that no firewall lies between the ranks."

# Without a setting, NCCL tries these rules in turn.
_NCCL_PREFERENCES = ("ib", "^docker,lo,virbr", "docker", "lo", "virbr")
_FAMILIES = (socket.AF_INET, socket.AF_INET6)


def nccl_setting() -> str | None:
    """Return the rule for interfaces that the user or the administrator has given NCCL, if any."""
    if os.environ.get(NCCL_INTERFACE):
        return os.environ[NCCL_INTERFACE]
    for path in (os.environ.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf"), "/etc/nccl.conf"):
        with contextlib.suppress(OSError):
            for line in Path(path).read_text(errors="replace").splitlines():
                name, _, value = line.partition("=")
                if name == NCCL_INTERFACE and value.strip():
                    return value.strip()
    return None


def nccl_interface() -> str | None:
    """Return the interface over which NCCL's ranks meet, by NCCL's own rules."""
    usable = _usable_interfaces()
    setting = nccl_setting()
    rules = [setting] if setting else _NCCL_PREFERENCES
    for rule in rules:
        for name in usable:
            if _matches(name, rule):
                return name
    return None


def _usable_interfaces() -> list[str]:
    """Return the interfaces that are up and have an address. Those with one of IPv4 come first."""
    addresses = psutil.net_if_addrs()
    states = psutil.net_if_stats()
    up = [name for name in addresses if name not in states or states[name].isup]
    usable = []
    for family in _FAMILIES:
        usable += [name for name in up if any(address.family == family for address in addresses[name])]
    return usable


def _matches(interface: str, rule: str) -> bool:
    """A rule lists prefixes. `=` in front makes them whole names, and `^` in front of that excludes them."""
    names = tuple(filter(None, rule.lstrip("^=").split(",")))
    are_whole_names = rule.removeprefix("^").startswith("=")
    is_listed = interface in names if are_whole_names else interface.startswith(names)
    return not is_listed if rule.startswith("^") else is_listed


def address_towards(host: str) -> str | None:
    """Return this machine's address on the way to `host`. It is None if there is no way, or only over loopback."""
    with contextlib.suppress(OSError):
        family, kind, _, _, target = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as route:
            route.connect(target)  # For UDP this only looks up the route, and sends nothing.
            address = route.getsockname()[0]
        return None if ipaddress.ip_address(address).is_loopback else address
    return None


def interface_towards(host: str) -> str | None:
    return _interfaces().get(address_towards(host) or "")


def is_this_machine(host: str) -> bool:
    with contextlib.suppress(OSError):
        address = str(socket.getaddrinfo(host, None)[0][4][0])
        return address in _interfaces() or ipaddress.ip_address(address).is_loopback
    return False


def _interfaces() -> dict[str, str]:
    """Return the interface of each of this machine's addresses."""
    return {each.address: name for name, own in psutil.net_if_addrs().items() for each in own}
