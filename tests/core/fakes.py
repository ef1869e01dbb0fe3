"""An agent that does as it is told, and a store that keeps only what it was given, as bytes."""

from dataclasses import dataclass

import msgspec
from msgspec.structs import replace

from rmgr.core.jobs import falsestarts, lookup
from rmgr.core.ops import liveness, modes, reports
from rmgr.core.ops.restore import Snapshot
from rmgr.core.state.job import Job
from rmgr.model import records
from rmgr.model.reasons import Reason
from rmgr.model.records import JobRecord, Machine, Result
from rmgr.wire import messages as wire

_encode = msgspec.msgpack.encode
_from_master = msgspec.msgpack.Decoder(wire.FromMaster).decode
_from_agent = msgspec.msgpack.Decoder(wire.FromAgent).decode
_job_record = msgspec.msgpack.Decoder(JobRecord).decode


@dataclass
class Attempt:
    order: wire.Order
    start: wire.Start
    report: wire.Report
    runs_command: bool


class FakeAgent:
    def __init__(
        self,
        lab,
        name,
        cpus=4,
        mem=64 * 2**30,
        gpus=0,
        only_user=None,
        features=("trial",),
        cards=(),
        scratch=0,
    ):
        self.lab, self.name = lab, name
        facts = {"ncpus": float(cpus), "physmem": float(mem), "arch": "x86_64", "os": "linux"}
        self.machine = Machine(
            "boot",
            "1",
            facts,
            tuple(range(cpus)),
            tuple(card.uuid for card in cards) or tuple(f"GPU-{n}" for n in range(gpus)),
            only_user,
            features,
            tuple(cards),
            scratch,
        )
        self.load, self.vector_fields, self.sequence = {"r1m": 0.0}, {"scratch": scratch}, 0
        self.link = None
        # Sends no datagram; answers no AskLoad; leaves what it receives in `inbox`.
        self.silent = self.hung = self.slow = False
        # The reason with which every start fails, and the error of every switch of mode.
        self.start_failure = self.mode_error = None
        # Jobs that fail to start here although a trial would pass.
        self.unlucky = set()
        self.attempts = {}
        self.inbox, self.outbox, self.received, self.spawned = [], [], [], []

    def got(self, kind):
        return [message for message in self.received if isinstance(message, kind)]

    def attempt(self, id):
        return self.attempts[max(key for key in self.attempts if key[0] == id)]

    def vector(self):
        self.sequence += 1
        load = {name: float(value) for name, value in self.load.items()}
        return wire.Vector(self.sequence, self.lab.mono, load, **self.vector_fields)

    def send_load(self):
        if not self.silent and (host := self.lab.state.hosts.exactly(self.name)):
            self.lab.apply(liveness.take_vector, host, self.vector())

    def connect(self, link, **hello):
        self.link, self.silent, self.inbox, self.outbox = link, False, [], []
        known = tuple(
            replace(a.report, order=replace(a.order, start=a.start)) for a in self.attempts.values()
        )
        hello = wire.Hello(self.name, "", 1, self.machine, self.vector(), known, **hello)
        self.lab.apply(liveness.open_link, self.lab.host(self.name), link, _from_agent(_encode(hello)))

    def reboot(self):
        self.machine = replace(self.machine, boot_id=self.machine.boot_id + "+")
        self.attempts = {}

    def receive(self, message):
        if message is None:
            self.link = None
        elif self.link:
            self.inbox.append(_from_master(_encode(message)))

    def speak(self):
        while self.inbox and not self.slow:
            self._obey(self.inbox.pop(0))
        said, self.outbox = self.outbox if self.link else [], []
        for message in said:
            take = {
                wire.Report: reports.take_report,
                wire.ModeReport: modes.take_report,
                wire.TrialReport: falsestarts.take_trial_report,
                wire.Vector: liveness.take_vector,
            }[type(message)]
            self.lab.apply(take, self.lab.host(self.name), _from_agent(_encode(message)))
        return bool(said)

    def _obey(self, message):
        self.received.append(message)
        if isinstance(message, wire.Order):
            self._take_order(message)
        elif isinstance(message, wire.Forget):
            self.attempts.pop((message.job, message.attempt), None)
        elif isinstance(message, wire.SwitchMode):
            self.outbox.append(wire.ModeReport(message.name, message.switch, self.mode_error))
        elif isinstance(message, wire.Trial):
            failure = self.start_failure
            error = failure.detail if failure and failure.code == "cannot_start" else None
            self.outbox.append(wire.TrialReport(message.number, error))
        elif isinstance(message, wire.AskLoad) and not self.hung:
            self.outbox.append(self.vector())

    def _take_order(self, order):
        key = (order.job, order.attempt)
        if key not in self.attempts:
            assert order.start or order.want == "gone", order
            first = order.start is not None and order.start.allocation[0].host == self.name
            self.attempts[key] = Attempt(order, order.start, wire.Report(*key, "starting"), first)
        attempt = self.attempts[key]
        attempt.order, started = order, attempt.report.started
        if attempt.report.stage == "ended":
            self.say(attempt)
        elif order.want == "gone":
            self._end(
                attempt, Result(Reason("killed"), signal=15 if started else None, unstarted=not started)
            )
        elif self.start_failure and attempt.report.stage == "starting":
            self._end(attempt, Result(self.start_failure, unstarted=True))
        elif order.job in self.unlucky and attempt.report.stage == "starting":
            self._end(
                attempt, Result(Reason("cannot_start", detail=f"no input for {order.job}"), unstarted=True)
            )
        elif order.want == "suspended":
            self.say(attempt, stage=order.want, obeyed=order.stamp, reasons=None)
        elif order.want != attempt.report.stage:
            if attempt.runs_command and not started:
                self.spawned.append(order.job)
                started = True
            self.say(attempt, stage=order.want, started=started)

    def refuse(self, id, reason, **result):
        """Answers the order that waits in the inbox of a slow agent."""
        order = next(m for m in self.inbox if isinstance(m, wire.Order) and m.job == id)
        self.inbox.remove(order)
        self.outbox.append(
            wire.Report(id, order.attempt, "ended", result=Result(reason, unstarted=True, **result))
        )

    def say(self, attempt, **changes):
        attempt.report = replace(attempt.report, **changes)
        self.outbox.append(attempt.report)

    def _end(self, attempt, result, **report):
        self.say(attempt, stage="ended", result=result, **report)

    def end(self, id, code=0, result=None, **report):
        self._end(self.attempt(id), result or Result(Reason("exit", value=code), code), **report)

    def pass_time(self, seconds):
        for attempt in self.attempts.values():
            report, limit = attempt.report, attempt.order.time_limit
            counter = {"running": "run_seconds", "suspended": "suspended_seconds", "ended": "ended_ago"}
            if name := counter.get(report.stage):
                attempt.report = replace(report, **{name: getattr(report, name) + seconds})
            if report.stage == "running" and limit and attempt.report.run_seconds >= limit:
                self._end(attempt, Result(Reason("time_limit", threshold=limit, unit="seconds"), signal=15))


def _lasting(record):
    """Counts that agents report again are not worth a commit."""
    parts = tuple(replace(part, cpu_seconds=0.0, peak_mem=0, measures=None) for part in record.parts)
    return replace(record, run_seconds=0.0, suspended_seconds=0.0, parts=parts)


class FakeStore:
    def __init__(self):
        self.jobs, self.blobs, self.records, self.attempts = {}, {}, {}, []

    def commit(self, effects):
        self.jobs.update((id, _encode(job.record)) for id, job in effects.jobs.items())
        self.blobs.update((blob.digest, blob.data) for blob in effects.blobs)
        self.attempts += msgspec.msgpack.decode(_encode(effects.attempts), type=list[records.AttemptRecord])
        for key, record in effects.records.items():
            if record is None:
                self.records.pop(key, None)
            else:
                self.records[key] = _encode(record)

    def read(self, kind, type):
        return {
            key: msgspec.msgpack.decode(data, type=type)
            for (stored_as, key), data in self.records.items()
            if stored_as == kind
        }

    def recall(self, id):
        if id in self.jobs:
            return Job(_job_record(self.jobs[id]))
        number, _, index = id.partition(".")
        if index and number in self.jobs:
            return lookup.unborn_element(self.recall(number), int(index))
        named = [record for record in map(_job_record, self.jobs.values()) if record.name == id]
        return Job(named[-1]) if named else None

    def snapshot(self):
        jobs = sorted(
            map(_job_record, self.jobs.values()), key=lambda r: (r.number, -1 if r.index is None else r.index)
        )
        done = {}
        for record in jobs:
            if record.index is not None and record.state == "done":
                done.setdefault(record.number, []).append(record.index)
        return Snapshot(
            self.read("meta", int | str).get("next_number", 1),
            list(self.read("host", records.HostRecord).values()),
            self.read("queue", records.QueueRecord),
            list(self.read("token", records.TokenRecord).values()),
            self.read("share", records.ShareRecord),
            self.read("reply", records.ReplyRecord),
            [record for record in jobs if not record.finished],
            dict(self.blobs),
            done,
            outcomes=self.read("outcome", records.OutcomeRecord),
            stored=self.read("stored", records.StoredRecord),
            reservations=list(self.read("reservation", records.ReservationRecord).values()),
            users=self.read("user", records.UserRecord),
            sessions=self.read("session", records.SessionRecord),
            notices=self.read("notice", records.NoticeRecord),
        )

    def check_against(self, state):
        for id, job in state.jobs.items():
            if _encode(job.record) != self.jobs[id]:
                assert _lasting(job.record) == _lasting(_job_record(self.jobs[id])), f"job {id} is not saved"
        hosts = {key: data for (kind, key), data in self.records.items() if kind == "host"}
        assert hosts == {host.name: _encode(host.record) for host in state.hosts}, "a host is not saved"
        unsent = {key: notice for backlog in state.outbox.values() for key, notice in backlog.notices.items()}
        assert unsent == self.read("notice", records.NoticeRecord), "a notice is not saved"
