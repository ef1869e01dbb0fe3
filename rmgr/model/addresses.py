"""`ADDR:PORT`, with an IPv6 address in brackets."""

from __future__ import annotations

import ipaddress
import re

from rmgr.model.errors import invalid, quoted


def split_address(text: str) -> tuple[str, int]:
    match = re.fullmatch(r"(?:\[([^\]]+)\]|([^:\[\]\s]*)):([0-9]{1,5})", text.strip())
    if not match or int(match[3]) > 65535:
        raise invalid(f"{quoted(text)} is not an address; write it like 127.0.0.1:7460 or [::1]:7460")
    return match[1] or match[2] or "0.0.0.0", int(match[3])


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
