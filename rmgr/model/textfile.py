"""Text files as editors really save them."""

from __future__ import annotations

from rmgr.model.errors import invalid

_UTF8_BOM = b"\xef\xbb\xbf"
# UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
_WIDE_BOMS = {
    b"\xff\xfe\0\0": "utf-32",
    b"\0\0\xfe\xff": "utf-32",
    b"\xff\xfe": "utf-16",
    b"\xfe\xff": "utf-16",
}


def decode_text(data: bytes, what: str) -> str:
    """A file's text with LF line ends and no BOM. `what` names the file in a refusal."""
    data = _with_lf(_narrow(data, what))
    if b"\0" in data:
        raise invalid(f"{what} is not text (it holds a NUL byte); save it as UTF-8")
    try:
        return data.decode()
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise invalid(
            f"{what} is not UTF-8 (byte 0x{data[error.start]:02x} on line {line}); save it as UTF-8"
        ) from None


def clean_script(data: bytes) -> bytes:
    """A job script as a shell can run it, in whatever 8-bit encoding it came."""
    data = _narrow(data, "the script")
    # Judged by the first line alone: a self-extracting script's payload must stay as it is.
    first_line, newline, _ = data.partition(b"\n")
    if not newline:
        return data.replace(b"\r", b"\n")
    return data.replace(b"\r\n", b"\n") if first_line.endswith(b"\r") else data


def _narrow(data: bytes, what: str) -> bytes:
    for bom, encoding in _WIDE_BOMS.items():
        if data.startswith(bom):
            try:
                return data.decode(encoding).encode()
            except UnicodeError:
                raise invalid(f"{what} begins like {encoding.upper()} but is not; save it as UTF-8") from None
    return data.removeprefix(_UTF8_BOM)


def _with_lf(data: bytes) -> bytes:
    return data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
