"""Notices from real daemons to a real SMTP server."""

import gzip
import json
import socket

import pytest

from rmgr.client import Client
from rmgr.store.backup import MAGIC
from tests.api.test_metrics import samples
from tests.compat.installed import Site
from tests.e2e.lab import BIN, OTHER_USER, eventually, free_port_pair, require_root
from tests.e2e.masters import follow_leader
from tests.store.postgres import postgres  # noqa: F401

OWN = f"{OTHER_USER}@example.org"
ADMIN = '[[notify]]\non = ["host.closed"]\nto = "mailto:admin@example.org"\n'


def status(lab, name):
    return next(each for each in lab.api("GET", "/v1/notices")["items"] if each["name"].startswith(name))


def test_a_user_gets_the_result_the_cause_and_the_end_of_the_output(lab, smtp):
    require_root()
    lab.start(smtp.start().toml)
    shell = "seq 100; echo out of cheese >&2; exit 3"
    options = ["--notify", "fail", "--name", "train", "-e", "errors", "--mail-to", "bob,eve@evil.example"]
    done = lab.rmgr("submit", *options, "--", "sh", "-c", shell, user=OTHER_USER)
    assert (
        f"no mail goes to 'eve@evil.example', which is not an address at example.org; it goes to {OWN}"
        in done.stderr
    )
    own, others = smtp.wait(OWN), smtp.wait("bob@example.org")
    assert own["Subject"] == others["Subject"] == "[rmgr] job 1 (train) failed: exited with status 3"
    assert own["From"] == "rmgr@example.org" and "Hosts:       a\n" in own.text
    assert "job 1:\n  | 81\n" in own.text and "  | 100\n" in own.text and "  | out of cheese\n" in own.text
    assert "cheese" not in others.text and "| 100" not in others.text

    # The output is read with its user's rights.
    (lab.work / "private").write_text("SECRET")
    (lab.work / "private").chmod(0o600)
    token = lab.token(OTHER_USER)
    lab.submit("ln -sf private rmgr-2.out", token, notify=["end"])
    assert "SECRET" not in smtp.wait(OWN, "Its output could not be read").text
    eventually(lambda: status(lab, "mail of")["sent"] == 3)
    assert len(smtp.messages) == 3
    assert [each["user"] for each in lab.api("GET", "/v1/notices", token=token)["items"]] == [OTHER_USER]
    assert not lab.api("GET", "/v1/notices", token=lab.token("someone"))["items"]


def test_with_no_mail_table_each_way_of_asking_says_that_none_will_come(lab):
    lab.start(hosts=())
    for words in (("submit", "--notify", "end", "--", "true"), ("modify", "1", "--notify", "all")):
        assert "job 1: no mail will come" in lab.rmgr(*words).stderr
    assert not lab.rmgr("modify", "1", "--notify", "none").stderr
    site = Site(lab, "lsf")
    # A tool that reads both streams as one must get the reply alone.
    assert "no mail will come" in site.run("bsub -N true").stderr
    assert "no mail" not in site.out("bsub -N true 2>&1")
    assert lab.job(site.submit("bsub -B -u bob -o out true 2>&1"))["request"]["mail_to"] == ["bob"]
    assert "no [mail] and no [[notify]]" in lab.rmgr("notices", "test", status=1).stderr


@pytest.mark.slow
def test_mail_outlives_a_dead_server_a_killed_master_and_a_lost_host(lab, smtp, monkeypatch):
    lab.start(smtp.toml + ADMIN)
    lab.wait(lab.submit("echo hello", notify=["end"]))
    lab.rmgr("close", "a", "--reason", "new fan")
    eventually(lambda: samples(lab)["rmgr_notice_destinations_failing",] == 2)
    assert samples(lab)["rmgr_notices_waiting",] == 2 and "Connection refused" in lab.rmgr("notices").stdout
    assert "admin@example.org: failed: 127.0.0.1: Connection" in lab.rmgr("notices", "test", status=1).stdout
    lab.agents["a"].kill()
    lab.master.kill()
    smtp.start()
    lab.master.start()
    assert smtp.wait("admin@example.org")["Subject"] == "[rmgr] host a closed: a is closed by root: new fan"
    assert "Its output could not be read" in smtp.wait("root@example.org", "job 1 (sh) done").text
    eventually(lambda: samples(lab)["rmgr_notices_total", "sent"] == 2)

    # What has been sent is not sent again.
    lab.master.kill()
    lab.master.start()
    monkeypatch.setenv("RMGR_DIR", str(lab.master.directory))
    with Client() as client:
        assert [each.waiting for each in client.notices()] == [0]
        assert [trial.error for trial in client.test_notices().items] == [None, None]
    assert len(smtp.messages) == 4 and "this trial" in smtp.messages[-1].text


@pytest.mark.slow
def test_a_server_that_hangs_delays_no_job_no_other_destination_and_no_exit(lab, smtp, webhook):
    with socket.create_server(("127.0.0.1", smtp.port)) as mute:
        mute.settimeout(40)
        tables = f'[[notify]]\non = ["job.done"]\nto = "http://{webhook.address}/hook"\n'
        lab.start(smtp.toml + 'timeout = "10m"\n' + tables)
        lab.submit("true", notify=["start"])
        with mute.accept()[0] as connection:
            id = lab.wait(lab.submit("true"))["id"]
            eventually(
                lambda: any(
                    event["subject"] == id for post in webhook.at("/hook") for event in post["events"]
                )
            )
            assert lab.master.stop() == 0
            connection.settimeout(40)
            assert connection.recv(1) == b""


@pytest.mark.slow
def test_a_storm_is_one_digest_and_a_bad_address_holds_up_no_other(lab, smtp):
    smtp.refusals = {"gone@example.org": "550 5.1.1 unknown", "full@example.org": "452 try later"}
    command = f"[[notify]]\non = ['job.cancelled']\ncommand = 'cat >> {lab.work}/documents'\n"
    lab.start(smtp.start().toml + command, hosts=())
    for name in ("full", "gone"):
        lab.api("POST", f"/v1/jobs/{lab.submit('true', notify=['end'], mail_to=[name])}/kill", {})
    for _ in range(120):
        lab.submit("true", notify=["end"])
    lab.rmgr("kill", "--user", "root")
    digest = smtp.wait("root@example.org")
    assert digest["Subject"] == "[rmgr] 120 jobs cancelled" and "22 more jobs cancelled" in digest.text
    eventually(lambda: [status(lab, "mail of")[key] for key in ("waiting", "sent", "dropped")] == [1, 120, 1])
    del smtp.refusals["full@example.org"]
    smtp.wait("full@example.org")
    assert len(smtp.messages) == 2
    eventually(lambda: status(lab, "cat")["sent"] == 122)
    documents = list(map(json.loads, (lab.work / "documents").read_text().splitlines()))
    assert {int(event["subject"]) for event in documents[-1]["events"]} >= set(range(3, 123))


@pytest.mark.slow
def test_a_backup_has_no_secret_and_no_unsent_notice(lab, smtp, webhook):
    webhook.status = 500
    config = f'[[notify]]\non = ["job.*"]\nto = "http://{webhook.address}/SECRET"\n'
    lab.start(config + smtp.toml.replace("//", "//me:SECRET@"), hosts=())
    lab.submit("true")
    eventually(lambda: status(lab, "http")["error"])
    lab.rmgr("backup", backup := lab.work / "backup")
    shown = lab.rmgr("config", "show").stdout + json.dumps(lab.json("config", "show"))
    shown += lab.rmgr("notices").stdout + lab.master.log
    assert "SECRET" not in shown and "answered 500" in lab.master.log
    assert b"SECRET" not in gzip.decompress(backup.read_bytes().removeprefix(MAGIC))
    lab.master.stop()
    lab.rmgr("restore", backup, "--dir", lab.master.directory, "--force")
    lab.config.write_text("[cluster]\nstore = 'sqlite'")
    lab.master.start()
    assert status(lab, "http")["waiting"] == 0
    lab.api("POST", "/v1/jobs/1/kill", {})
    assert "a backup leaves out" in eventually(lambda: status(lab, "http")["error"])


@pytest.mark.slow
def test_a_standby_sends_what_the_leader_could_not(lab, webhook, postgres):  # noqa: F811
    webhook.status = 503
    store = f'"{postgres.new_database()}"'
    lab.write_config(
        f'[[notify]]\non = ["job.submitted"]\nto = "http://{webhook.address}/SECRET"', store=store
    )
    (only_store := lab.root / "standby.toml").write_text(f"[cluster]\nstore = {store}")
    first, second = (
        lab.daemon(name, [BIN / "rmgr", "master", "--dir", lab.root / name, "--config", config]).start(
            "--listen", f"127.0.0.1:{free_port_pair()}"
        )
        for name, config in (("one", lab.config), ("two", only_store))
    )
    assert follow_leader(lab, first, second) is first
    id = lab.submit("true")
    eventually(lambda: status(lab, "http")["error"])
    first.kill()
    webhook.status = 200
    assert eventually(lambda: webhook.at("/SECRET"))[0]["events"][0]["subject"] == id
