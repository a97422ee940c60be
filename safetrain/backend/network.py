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
GLOO_INTERFACE, NCCL_INTERFACE = "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"
NCCL_REMEDY = (
    "Try NCCL_P2P_DISABLE=1 and then NCCL_IB_DISABLE=1, and name the network's interface in NCCL_SOCKET_IFNAME. "
    "NCCL_DEBUG=INFO says more."
)
GLOO_REMEDY = "Name the network's interface in GLOO_SOCKET_IFNAME, and check that no firewall lies between the ranks."

_NCCL_PREFERENCES = ("ib", "^docker,lo,virbr", "docker", "lo", "virbr")
_FAMILIES = (socket.AF_INET, socket.AF_INET6)


def nccl_setting() -> str | None:
    """The interfaces that the user or the administrator has told NCCL to use."""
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
    """The interface over which NCCL's ranks meet, by NCCL's own rules."""
    addresses, states = psutil.net_if_addrs(), psutil.net_if_stats()
    usable = [
        name
        for family in _FAMILIES
        for name, own in addresses.items()
        if any(each.family == family for each in own) and (name not in states or states[name].isup)
    ]
    setting = nccl_setting()
    rules = [setting] if setting else _NCCL_PREFERENCES
    return next((name for rule in rules for name in usable if _matches(name, rule)), None)


def _matches(interface: str, rule: str) -> bool:
    """A rule lists prefixes. `=` in front makes them whole names, and `^` in front of that excludes them."""
    names = tuple(filter(None, rule.lstrip("^=").split(",")))
    listed = interface in names if rule.removeprefix("^").startswith("=") else interface.startswith(names)
    return listed != rule.startswith("^")


def address_towards(host: str) -> str | None:
    """This machine's address on the way to `host`. None if there is no way, or it is over loopback."""
    with contextlib.suppress(OSError):
        family, kind, _, _, target = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as route:
            route.connect(target)  # for UDP this only looks up the route, and sends nothing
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
    """The interface of each of this machine's addresses."""
    return {each.address: name for name, own in psutil.net_if_addrs().items() for each in own}
