"""Seconds from the leader's end until a new job runs, with default settings: python -m tests.e2e.measure_failover"""

import contextlib
import io
import signal
import statistics
import time

from tests.e2e.lab import Lab
from tests.e2e.masters import add_master, follow_leader, url_of
from tests.store.postgres import Server

TRIALS = {signal.SIGKILL: 10, signal.SIGTERM: 3, signal.SIGSTOP: 3}


def trial(lab, leader, standby, ending, token):
    began = time.time()
    leader.signal(ending)
    # A frozen master would keep the client waiting, which is not what is measured.
    env = {"RMGR_URL": url_of(standby), "RMGR_TOKEN": token}
    if ending == signal.SIGSTOP:
        follow_leader(lab, standby)
    id = lab.rmgr("submit", "--", "date", "+%s.%N", env=env).stdout.strip()
    follow_leader(lab, standby)
    lab.wait(id)
    assert "host.unavail" not in {event["type"] for event in lab.events()}
    leader.kill()
    leader.start()
    return float(lab.output(id)) - began


def main():
    with contextlib.closing(Server()) as server:
        lab, store = Lab(), server.new_database()
        try:
            config = f'[cluster]\nstore = "{store}"\nallow_root_jobs = true\n'
            masters = [add_master(lab, "one", store, config=config), add_master(lab, "two", store)]
            follow_leader(lab, *masters)
            lab.add_agent("a", cgroup=False)
            token = lab.token("root", "admin")
            for ending, count in TRIALS.items():
                seconds = []
                for _ in range(count):
                    seconds.append(trial(lab, *masters, ending, token))
                    masters.reverse()
                least, median, most = min(seconds), statistics.median(seconds), max(seconds)
                print(
                    f"{ending.name}: {count} trials, least {least:.2f}, median {median:.2f}, most {most:.2f}"
                )
        finally:
            with contextlib.redirect_stdout(io.StringIO()):
                lab.close()


if __name__ == "__main__":
    main()
