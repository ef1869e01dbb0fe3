import json
import subprocess
from datetime import UTC, datetime

from rmgr.client import Client
from rmgr.master.events import KEPT_EVENTS
from tests.api.crowd import start_crowd
from tests.e2e.lab import Probe, eventually


def told(lab, subject):
    return [(event["type"], event["by"]) for event in lab.events(subject)]


def test_changes_are_told_with_their_authors(lab):
    lab.start()
    ada, grace = lab.token("ada", "admin"), lab.token("grace", "operator")
    start = lab.api("GET", "/v1/hosts")["event_id"]
    with lab.spawn("events", "-f", "--json", "--after", start, stdout=subprocess.PIPE) as follower:
        try:
            job = lab.submit("sleep 300")
            lab.until(job, "running")
            lab.api("PUT", "/v1/hosts/a/lock", {"reason": "demo\nevent: x"}, token=grace)
            lab.api("DELETE", "/v1/hosts/a/lock", token=grace)
            lab.until(job, "running")
            lab.api("PATCH", "/v1/queues/normal", {"paused": True}, token=ada)
            lab.api("POST", f"/v1/jobs/{job}/kill?wait=30", token=ada)
            followed = [json.loads(follower.stdout.readline()) for _ in range(8)]
        finally:
            follower.kill()
    assert followed == lab.events()[-8:]
    assert [(event["type"], event["by"]) for event in followed[1:] if event["type"] != "job.resumed"] == [
        ("job.running", "rmgr"),
        ("host.locked", "grace"),
        ("job.suspended", "grace"),
        ("host.unlocked", "grace"),
        ("queue.paused", "ada"),
        ("job.cancelled", "ada"),
    ]


def test_a_host_turns_busy_and_ok_by_thresholds_and_windows(lab):
    heat = Probe(lab)
    config = heat.toml + "[hosts.a]\nsched = { heat = 60 }\n"
    lab.start(config)

    def turns(kind, text):
        eventually(lambda: (last := lab.events("a")[-1])["type"] == kind and text in last["text"], lab.events)

    heat.set(70)
    turns("host.busy", "heat on a is 70; jobs start within 60")
    heat.set(71)
    lab.agents["a"].stop()
    turns("host.unavail", "")
    lab.agents["a"].start()
    turns("host.busy", "heat on a is 71")
    heat.set(50)
    turns("host.ok", "")
    assert [kind for kind, _ in told(lab, "a")][:4] == ["host.joined", "host.ok", "host.busy", "host.unavail"]
    lab.reload(config + f'dispatch_window = "{closed_window()}"', timezone='"UTC"')
    turns("host.busy", "window")


def closed_window():
    hour = (datetime.now(UTC).hour + 10) % 20
    return f"{hour:02}:00-{hour + 1:02}:00"


def test_a_subscriber_that_missed_events_is_told(lab):
    start_crowd(lab, 2000, exchange_interval='"1m"')
    with Client(directory=str(lab.master.directory)) as client:
        start = client.last_event_id()
        for _ in range(KEPT_EVENTS // 4000 + 1):
            lab.request("POST", "/v1/hosts/-/close", {"hosts": "*"})
            lab.request("POST", "/v1/hosts/-/open", {"hosts": "*"})
        lost, *kept = client.events(after=start, follow=False)
        assert lost.type == "events.lost" and "too far behind" in lost.text and len(kept) == KEPT_EVENTS
        assert "started again" in next(client.events(after="99-1", follow=False)).text
