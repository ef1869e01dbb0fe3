"""What a job takes from the process that submits it. No argparse here, so that bsub and qsub start quickly."""

from __future__ import annotations

import os

from rmgr.cli.output import warn
from rmgr.model.errors import invalid, quoted

_SECRETS = (b"RMGR_TOKEN", b"RMGR_JOIN")


def utf8(text: str, what: str) -> str:
    try:
        return os.fsencode(text).decode()
    except UnicodeError:
        raise invalid(f"{what} {quoted(os.fsencode(text))} is not UTF-8") from None


def current_dir() -> str:
    """As the shell names it, since an automounter's real path may not exist on other hosts."""
    try:
        real, named = os.getcwd(), os.environ.get("PWD", "")
    except FileNotFoundError:
        raise invalid("the current directory no longer exists") from None
    return named if os.path.isabs(named) and os.path.realpath(named) == real else real


def script_field(script: bytes) -> dict[str, str]:
    if b"\0" not in script:
        try:
            return {"script": script.decode()}
        except UnicodeDecodeError:
            pass
    from binascii import b2a_base64

    return {"script_base64": b2a_base64(script, newline=False).decode()}


def environment(quiet: bool = False) -> dict[str, str]:
    """Less what is secret, or is not UTF-8 and so cannot be sent."""
    variables = {}
    for name, value in os.environb.items():
        try:
            if name and name not in _SECRETS:
                variables[name.decode()] = value.decode()
        except UnicodeDecodeError:
            if not quiet:
                warn(f"the variable {name.decode(errors='replace')} is not UTF-8, and is left out")
    return variables


def current_umask() -> int:
    umask = os.umask(0o077)
    os.umask(umask)
    return umask
