import json

import pytest

from rmgr.commands.config_check import run
from rmgr.master.configuration import load_file, load_text
from rmgr.model.errors import Refusal


def test_a_file_saved_on_windows_loads(tmp_path):
    (tmp_path / "c.toml").write_bytes("[cluster]\r\nname = 'lab'\r\n".encode("utf-16"))
    loaded = load_file(str(tmp_path / "c.toml"))
    assert (loaded.config.cluster.name, loaded.text) == ("lab", "[cluster]\nname = 'lab'\n")


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (None, "No such file"),
        (b"a = 1", "a: unknown key"),
        (b"\xe9", "not UTF-8"),
        (b"#" * (5 << 20), "4 MiB"),
    ],
    ids=["missing", "wrong", "latin-1", "large"],
)
def test_errors_start_with_the_path(tmp_path, data, cause):
    path = tmp_path / "c.toml"
    if data is not None:
        path.write_bytes(data)
    with pytest.raises(Refusal, match=f"^{path}: .*{cause}"):
        load_file(str(path))


def test_hooks_are_imported(tmp_path, monkeypatch):
    (tmp_path / "rack_hook.py").write_text("def order(job, hosts):\n    return ['b', 'a']\n")
    (tmp_path / "quitting_hook.py").write_text("raise SystemExit(3)\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert load_text("pes.p.order_hosts = 'rack_hook:order'").hooks["p"]({}, []) == ["b", "a"]
    for hook, cause in (("rack_hook:ordr", "did you mean 'order'"), ("quitting_hook:f", "SystemExit")):
        with pytest.raises(Refusal, match=f"^pes.p.order_hosts: .*{cause}"):
            load_text(f"pes.p.order_hosts = '{hook}'")


def test_config_check_passes_with_warnings(tmp_path, capsys):
    path = tmp_path / "c.toml"
    path.write_text("queues.a.users = []")
    assert run(["config", "check", str(path)]) == 0
    out, err = capsys.readouterr()
    assert "is valid, with 1 warning" in out
    assert run(["config", "check", "--json", str(path)]) == 0
    assert json.loads(capsys.readouterr().out) == {
        "ok": True,
        "warnings": [err.removeprefix("warning: ").strip()],
    }


def test_a_name_that_is_no_user_gets_a_warning(tmp_path):
    (path := tmp_path / "rmgr.toml").write_text(
        '[cluster]\nshares = { rooot = 2, root = 1 }\n[limits."*"]\n[limits."%root"]\n[limits.tty]\n'
        '[projects.x]\nmembers = ["%nosuch"]'
    )
    assert load_file(str(path)).warnings == [
        "cluster.shares: there is no user 'rooot' on this machine",
        "limits: there is no user 'tty' on this machine; for the group, write '%tty'",
        "projects.x.members: there is no group 'nosuch' on this machine",
    ]
