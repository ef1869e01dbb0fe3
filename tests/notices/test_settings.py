"""`[mail]` and `[[notify]]`: what is refused, and what is hidden."""

import tomllib

import pytest

from rmgr.master.configuration import load_file, load_text
from rmgr.model.errors import Refusal
from rmgr.model.redaction import has_hidden_part, hide_destinations, hide_urls

ON = "[[notify]]\non = ['host.*']\n"


def test_the_domain_and_the_sender_each_default_from_the_other():
    assert load_text("mail.domain = 'lab.example'").config.mail.sender == "rmgr@lab.example"
    assert load_text("mail.from = 'The lab <hpc@lab.example>'").config.mail.domain == "lab.example"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[mail]", "mail.domain: is required"),
        ("mail = {domain = 'x', form = 'a@x'}", "did you mean 'from'?"),
        ("mail = {domain = 'x', url = 'smtp://me:SECRET/1@x'}", "mail.url: must be like smtp://"),
        ("mail = {domain = 'x', url = 'mail.example.org'}", "mail.url: must be like smtp://"),
        ('mail = {domain = "x", from = "a@x\\nBcc: b@y"}', "mail.from: "),
        ("mail = {domain = 'x', addresses = {ada = 'ada'}}", "mail.addresses.ada: 'ada' is not an address"),
        ("mail = 'smtp://me:SECRET@x'", "must be a table"),
        ("[notify]\non = 'host.ok'", "write [[notify]] with double brackets"),
        ("[[notify]]\ncommand = 'x'", "notify.1.on: is required"),
        ("[[notify]]\non = []\ncommand = 'x'", "names no event"),
        (
            ON + "command = 'x'\n[[notify]]\non = 'host.unavial'",
            "notify.2.on: 'host.unavial' is no event; did you",
        ),
        ("[[notify]]\non = ['hosts.*']", "did you mean 'host.*'?"),
        ("[[notify]]\non = ['host.down']", "host.unreach, host.unavail"),
        (ON, "needs either `to` or `command`"),
        (ON + "to = 'mailto:a@x'", "needs a [mail] table"),
        (ON + "to = 'a@x'", "write it as mailto:a@x"),
        (ON + "to = 'mailto://a:SECRET@x'", "with no slashes"),
        (ON + "to = 'hooks.example/SECRET'", "must be mailto:ADDRESS or a URL"),
        (ON + "to = 'https://x:SECRET/'", "is not a valid URL"),
        (ON + "to = https://x/SECRET", "line 3 is not valid TOML"),
        (ON + "command = 'x'\ntimeout = '1h'", "from 1s to 10m"),
    ],
)
def test_a_mistake_is_named_and_no_secret_is(text, message):
    with pytest.raises(Refusal) as caught:
        load_text(text)
    assert message in caught.value.message and "SECRET" not in caught.value.message


@pytest.mark.slow
def test_apprise_checks_its_own_urls(tmp_path):
    (path := tmp_path / "rmgr.toml").write_text(ON + "to = 'slak://SECRET/b/c'")
    with pytest.raises(Refusal, match=r"notify\.1\.to: Apprise knows no such service") as caught:
        load_file(str(path))
    assert "SECRET" not in caught.value.message


@pytest.mark.parametrize(
    ("text", "hidden"),
    [
        ("smtp://mail.example.org:25", None),
        ("smtps://me@x.example:it's@SECRET@mail.example.org", "smtps://me@x.example:***@mail.example.org"),
        ("http://127.0.0.1:9000/", None),
        ("https://hooks.example/T1/SECRET?a=b", "https://hooks.example/***"),
        ("https://me:12/SECRET@hooks.example", "https://***"),
        ("https://hooks.example?SECRET", "https://***"),
        ("slack://SECRET/b/c", "slack://***"),
        (
            "curl -d @- 'https://x.example/SECRET' || echo '***'",
            "curl -d @- 'https://x.example/***' || echo '***'",
        ),
        ("echo '*** down'", None),
    ],
)
def test_a_urls_secrets_are_hidden(text, hidden):
    assert hide_urls(text) == (hidden or text)
    assert not has_hidden_part(text) and has_hidden_part(hide_urls(text)) == bool(hidden)


def test_the_file_is_still_valid_with_its_secrets_hidden_and_is_otherwise_the_same():
    rest = """# It's "ours": see https://wiki.example/rmgr\n[indices.a]\ncommand = 'curl http://x.example/load'\n"""
    text = (
        '[mail]\ndomain = "x"\n"url" = "smtp://me:\\u0053ECRET@x"\n'
        f"{ON}# to = 'slack://SECRET/old'\nto = '''https://x.example/SECRET'''\n"
        f'{ON}command = """\ncurl "https://x.example/SECRET"\necho \\\\ done"""\n{rest}'
    )
    hidden = hide_destinations(text, load_text(text).config)
    assert "ECRET" not in hidden and hidden.endswith(rest)
    assert tomllib.loads(hidden)["notify"][1]["command"] == 'curl "https://x.example/***"\necho \\ done'
    assert load_text(hidden).config.mail.url == "smtp://me:***@x"
