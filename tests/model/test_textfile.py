import pytest

from rmgr.model.errors import Refusal
from rmgr.model.textfile import clean_script, decode_text

TEXT = "#!/bin/sh\necho é\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le"])
def test_a_bom_and_crlf_change_nothing(encoding):
    data = ("\ufeff" + TEXT.replace("\n", "\r\n")).encode(encoding)
    assert decode_text(data, "f") == TEXT
    assert clean_script(data) == TEXT.encode()


def test_bare_carriage_returns_end_lines():
    assert decode_text(b"a\rb\r", "f") == "a\nb\n"
    assert clean_script(b"a\rb\r") == b"a\nb\n"


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (TEXT.encode("latin-1"), "the list is not UTF-8 .byte 0xe9 on line 2"),
        (b"text\0", "the list is not text"),
        (b"\xff\xfea", "the list is not UTF-16"),
    ],
)
def test_what_is_not_text_is_refused(data, cause):
    with pytest.raises(Refusal, match=cause):
        decode_text(data, "the list")


def test_a_script_keeps_its_encoding_and_its_payload():
    assert clean_script(b"echo \xe9\r\n") == b"echo \xe9\n"
    archive = b"#!/bin/sh\nexit\n\0\r\n\xff\r"
    assert clean_script(archive) == archive
