import json
import re
import shutil
import socket
import subprocess
from urllib.parse import quote
from urllib.request import ProxyHandler, build_opener

from prometheus_client.parser import text_string_to_metric_families

from tests.api.crowd import start_crowd
from tests.e2e.lab import ROOT, eventually, free_port_pair, missing

DEPLOY = ROOT / "deploy/prometheus"


def promtool(*words, **options):
    command = [shutil.which("promtool") or missing("promtool"), *words]
    done = subprocess.run(command, capture_output=True, **options)
    assert done.returncode == 0, (done.stdout.decode(), done.stderr.decode())


def samples(lab):
    text = lab.request("GET", "/metrics")[2].decode()
    return {
        (sample.name, *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }


def test_metrics_count_what_happens_and_name_no_host_or_job(lab):
    start_crowd(lab, 2000, "[resources.matlab]\ncount = 10")
    assert lab.request("GET", "/metrics", tcp=True)[0] == 401
    lab.until(lab.submit("true", use={"matlab": 2}), "running")
    lab.submit("true", array="1-7", hold=True)
    lab.api("PUT", "/v1/hosts/gpu001/lock")
    lab.request("GET", "/no/such/gpu001")
    with socket.socket(type=socket.SOCK_DGRAM) as sender:
        sender.sendto(b"noise", ("127.0.0.1", lab.port + 1))
    eventually(lambda: samples(lab)["rmgr_dropped_total", "malformed", "datagram"] == 1)
    eventually(lambda: samples(lab)["rmgr_event_loop_lag_seconds_count",])

    found = samples(lab)
    assert sum(value for key, value in found.items() if key[0] == "rmgr_hosts") == 2000
    assert found["rmgr_hosts", "locked"] == found["rmgr_events_total", "host.locked"] == 1
    assert (found["rmgr_jobs", "normal", "running"], found["rmgr_jobs", "normal", "pending"]) == (1, 7)
    assert found["rmgr_resources_used", "matlab"] == 2 and found["rmgr_commit_duration_seconds_count",] >= 3
    assert found["rmgr_http_requests_total", "PUT", "/v1/hosts/{name}/lock", "200"] == 1
    assert len(found) < 120 and "gpu001" not in str(found)

    lab.reload("[resources.matlab]\ncount = 10", anonymous_read="true", inactivity_limit=1000)
    status, _, text = lab.request("GET", "/metrics", tcp=True)
    assert status == 200
    promtool("check", "metrics", input=text)


def test_the_alerts_are_valid_and_fire():
    promtool("check", "rules", DEPLOY / "alerts.yml")
    promtool("test", "rules", ROOT / "tests/api/alerts_test.yml")


def test_prometheus_scrapes_with_the_example_configuration(lab):
    prometheus = shutil.which("prometheus") or missing("prometheus")
    lab.start()
    example = (DEPLOY / "scrape.yml").read_text()
    # On loopback the master serves plain HTTP.
    here = {"head.lab.example:7460": f"127.0.0.1:{lab.port}", "scheme: https": "scheme: http", "15s": "1s"}
    for old, new in here.items():
        assert old in example
        example = example.replace(old, new)
    (lab.work / "scrape.yml").write_text(example)
    (lab.work / "rmgr.token").write_text(lab.token("prometheus", "viewer") + "\n")
    shutil.copy(lab.master.directory / "ca.pem", lab.work / "rmgr-ca.pem")
    shutil.copy(DEPLOY / "alerts.yml", lab.work)
    address = f"127.0.0.1:{free_port_pair()}"
    options = [f"--config.file={lab.work}/scrape.yml", f"--storage.tsdb.path={lab.work}/data"]
    server = lab.daemon("prometheus", [prometheus, *options, f"--web.listen-address={address}"]).start(
        wait=False
    )

    def query(expression):
        try:
            with build_opener(ProxyHandler({})).open(
                f"http://{address}/api/v1/query?query={quote(expression)}"
            ) as reply:
                return json.load(reply)["data"]["result"]
        except OSError:
            return []

    eventually(lambda: query('rmgr_hosts{job="rmgr", status="ok"} == 1'), lambda: server.log)
    for name in set(re.findall(r"\b(?:rmgr|process)_\w+", (DEPLOY / "alerts.yml").read_text())):
        eventually(lambda name=name: query(name), f"{name} is scraped")
