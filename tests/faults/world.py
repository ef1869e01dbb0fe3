"""A cluster under seeded faults, with the promises of docs/reference/reliability.md checked throughout."""

import contextlib
import itertools
import os
import random
import tempfile
from collections import Counter
from functools import cache, partial

import msgspec

from rmgr.core.jobs import lookup
from rmgr.core.ops import actions, configure, locks, membership, modify, requeue, saves, submission, tokens
from rmgr.core.ops.access import Caller
from rmgr.core.state.config import CompiledConfig
from rmgr.core.state.job import Job
from rmgr.model.conditions import leaves, parse_condition
from rmgr.model.configfile import parse_config
from rmgr.model.errors import Refusal
from rmgr.model.records import AttemptRecord, JobRecord, SnapshotRef
from rmgr.model.requests import JobChanges, JobRequest, JoinTokenRequest, LockRequest
from rmgr.store.elements import whole
from rmgr.store.sqlite import Sqlite
from rmgr.store.store import Store
from rmgr.wire import messages as wire
from rmgr_agent.jobs.attempt.progress import MAIN
from tests.faults import files
from tests.faults.host import Crash, Host, Process
from tests.faults.master import Link, Master

ADMIN, USER = Caller("root", "admin"), Caller("ada", "user")
CONFIG = """
[cluster]
control_interval = "2s"
[indices.heat]
command = "true"
[resources.licence]
count = 2
[hosts."*"]
slots = {slots}
[queues.normal]
sched = {{ heat = 50 }}
stop = {{ heat = 80 }}
kill_grace = "1s"
lend_after = "3s"
[queues.orphans]
orphan_after = "21s"
requeue_after = "10s"
kill_grace = "1s"
pre_command = "true"
post_command = "true"
suspend_command = "true"
resume_command = "true"
[queues.high]
priority = 5
preempts = ["normal"]
preempt_by = "requeue"
"""
_record_of = msgspec.msgpack.Decoder(JobRecord).decode


class BrokenPromise(AssertionError):
    pass


@cache
def _compiled(slots):
    text = CONFIG.format(slots=slots)
    return CompiledConfig(parse_config(text), text)


def promise(holds, what):
    if not holds:
        raise BrokenPromise(what)


class World:
    def __init__(self, seed, directory):
        self.chance = random.Random(seed)
        # By chance alone, few long jobs with a lease would meet a long outage.
        self.all_leased = seed % 5 == 4
        self.time, self.wall_offset = 1000.0, 1.7e9
        self.slots, self.within_limits, self.crash_rate = 3, True, 0.0
        self.store = Store(Sqlite(f"{directory}/state.db"))
        self.master, self.replaced, self.store_is_full = None, [], False
        self.master = Master(self)
        self.hosts = [Host(self, name) for name in "abc"]
        self.links, self.datagrams, self.old_orders = [], [], []
        self.partitioned, self.stalled_until = set(), 0.0
        self.numbers = itertools.count(1)
        # The truth, and what users have been told.
        self.starts, self.exits = Counter(), {}
        self.acknowledged, self.locked = {}, {}
        self.orphans = set()
        # Saves that are on their way, those that once were, and by job the newest checkpoint that was acknowledged.
        self.sendings, self.old_sendings, self.checkpoints = [], [], {}
        self.resumptions = 0
        # By a job's name, the job that it must wait for.
        self.parents = {}
        # How often a user has said that a job may run once more, and the hosts that have lacked its directory.
        self.requeues, self.spoilt = Counter(), set()
        self._requeues_at_last_start = {}
        self.faults, self.troubled = Counter(), set()
        # By host, the number of the newest request to lock or unlock it.
        self._last_turn = {}
        self.master.apply(tokens.create_for_joining, ADMIN, JoinTokenRequest(), "secret")
        for host in self.hosts:
            self.master.apply(membership.join, wire.Join(host.name, "secret", host.name * 32))
        self._quietly(20)

    @property
    def wall(self):
        return self.time + self.wall_offset

    def compiled(self):
        return _compiled(self.slots)

    def stored(self):
        rows = self.store.connection.execute("SELECT body FROM jobs")
        return {record.id: record for (body,) in rows for record in [_record_of(body)]}

    # The truth.

    def spawned(self, host, job, attempt, name):
        if name != MAIN:
            return Process(job, attempt, name, self.chance.random(), 0, False)
        twins = [p for other in self.hosts for p in other.processes if (p.job, p.name) == (job, MAIN)]
        promise(not twins, f"two attempts of job {job} run at once")
        self.starts[attempt] += 1
        promise(self.starts[attempt] == 1, f"attempt {attempt} started twice")
        record = self.stored().get(job)
        promise(record is not None, f"job {job} runs, and the store does not have it")
        is_allowed = self.requeues[record.number] > self._requeues_at_last_start.get(job, -1)
        promise(record.rerunnable or is_allowed, f"job {job} is not rerunnable and started twice")
        self._requeues_at_last_start[job] = self.requeues[record.number]
        if parent := self.parents.get(record.name):
            codes = [code for name, (*_, code) in self.exits.items() if name.startswith(f"{parent}-")]
            promise(0 in codes, f"job {job} runs, and job {parent} has never succeeded")
        status = self.chance.choice((0, 0, 3, 7)) << 8
        seconds = 40 if self.all_leased else self.chance.choice((0.1, 2, 10, 40))
        if name == "main" and any(attempt in host.folders for host in self.hosts):
            # Long enough to save, and then to be evicted.
            seconds = max(seconds, self.chance.choice((10, 40, 40)))
        return Process(job, attempt, name, seconds, status, self.chance.random() < 0.2)

    def resumed(self, host, job, attempt):
        first, second = (folder := host.folders[attempt]).versions
        promise(first == second, f"attempt {attempt} resumes from a torn checkpoint")
        promise(first >= self.checkpoints.get(job, 0), f"attempt {attempt} resumes from an older checkpoint")
        self.resumptions += bool(first)
        number = int(attempt.rpartition("-")[2])
        return files.Trainer(
            host, job, number, folder, self.chance.random() < 0.6, self.chance.random() < 0.6
        )

    def exited(self, host, process):
        self.exits[process.attempt] = (host, host.boot, process.status >> 8)

    def check_store(self):
        stored = self.stored()
        for id, name in self.acknowledged.items():
            promise(id in stored and stored[id].name == name, f"acknowledged job {id} is lost")
        hosts = {record.name: record for record in self.store.load().hosts}
        for name in (name for name, locked in self.locked.items() if locked):
            promise(any(lock.by == "root" for lock in hosts[name].locks), f"the lock of {name} is lost")
        for id, record in stored.items():
            if record.finished and not record.array:
                if record.result.reason.code == "cannot_start":
                    able = {host.name for host in self.hosts} - self.spoilt - self.troubled
                    needed = 2 if record.needs.pe else 1
                    promise(len(able) < needed, f"job {id} failed to start, and {able} could have started it")
                host, boot, code = self.exits.get(f"{id}-{record.attempt}", (None, None, None))
                promise(record.result.exit_code in (None, code), f"job {id} has an invented exit code")
                # The master may have given an orphan up, or a reboot have lost the journal.
                excused = host is None or host.boot != boot or f"{id}-{record.attempt}" in self.orphans
                promise(excused or self._recorded_exit(record) == code, f"the exit code of job {id} is lost")
                if record.launch.snapshot and not excused:
                    saved = [output.attempt for output in record.saved.outputs] if record.saved else []
                    promise(record.attempt in saved, f"job {id} has finished, and its output is not saved")

    def _recorded_exit(self, record):
        """A job that was requeued and then cancelled keeps its last attempt's exit code in the accounts."""
        if record.parts:
            return record.result.exit_code
        rows = self.store.connection.execute("SELECT body FROM attempts WHERE number = ?", (record.number,))
        attempts = (msgspec.msgpack.decode(body, type=AttemptRecord) for (body,) in rows)
        last = next((a for a in attempts if (a.job, a.attempt) == (record.id, record.attempt)), None)
        return last and last.result.exit_code

    def check_owner(self, host):
        """With no master, a lock on the host still makes every job there stand still."""
        if host.guard and host.book.in_force():
            for attempt in host.table.attempts.values():
                progress = attempt.progress
                excused = (
                    progress.result or progress.ending or attempt.finishing or attempt.start.suspend_command
                )
                promise(
                    excused or attempt.name in host.frozen or attempt.executor.is_empty(),
                    f"job {attempt.job} runs on a locked host",
                )

    # Ordinary life.

    def _masters(self):
        return [
            master
            for master in (self.master, *self.replaced)
            if master.alive and self.time >= self.stalled_until
        ]

    def pass_time(self):
        seconds = self.chance.uniform(0.05, 0.5)
        whole_second = int(self.time + seconds) != int(self.time)
        self.time += seconds
        for master in self.replaced:
            if master.alive and self.time >= master.serves_until:
                master.kill()
        for host in self.hosts:
            host.run(seconds)
            if whole_second and host.table and host.session:
                self.datagrams.append((host, *host.session, host.vector()))

    def _check_blame(self, before):
        for host in self.hosts:
            if self.master.state.hosts[host.name].reach == "unavail" != before[host.name]:
                promise(
                    host.name in self.troubled, f"{host.name} is alive and in reach, and was marked unavail"
                )

    def run_hosts(self):
        for host in self.hosts:
            if self.chance.random() < 0.8:
                host.run_keeper()
            if host.table:
                with self._agent(host):
                    host.step()
                    self.check_owner(host)
            if host.table and host.link is None and host.name not in self.partitioned and self._masters():
                host.link = Link(host, self.chance.choice(self._masters()), next(self.numbers))
                host.link.to_master.append(host.hello())
                self.links.append(host.link)

    @contextlib.contextmanager
    def _agent(self, host):
        try:
            yield
        except Crash:
            self.kill_agent(host)

    def deliver(self, share=1.0):
        for link in list(self.links):
            if link.host.name not in self.partitioned:
                self._deliver_on(link, share)
        self.sendings = [sending for sending in self.sendings if sending.answer is None]
        for sending in self.sendings:
            if files.is_due(sending, self) and self.chance.random() < share:
                self._take_save(sending)
        self.chance.shuffle(self.datagrams)
        for _ in range(round(len(self.datagrams) * share) if self.time >= self.stalled_until else 0):
            host, master, number, vector = self.datagrams.pop()
            if master.alive and host.name not in self.partitioned:
                master.receive_datagram(number, vector)

    def _take_save(self, sending):
        request, master = sending.request, self.master
        if master not in self._masters():
            return
        sending.sent_at = self.time
        self.old_sendings.append(sending)
        refs = {digest: SnapshotRef(digest, 1, 1) for digest in (request.checkpoint, files.SENT.digest)}

        def acknowledge():
            if request.checkpoint and sending.answer is None:
                newest = max(
                    files.versions_of(refs[request.checkpoint])[0], self.checkpoints.get(sending.job, 0)
                )
                self.checkpoints[sending.job] = newest
            sending.answer = ""

        try:
            job = master.state.jobs.get(sending.job) or Job(self.stored()[sending.job])
            master.apply(saves.save, USER, job, request, refs)
        except Refusal as refusal:
            master.acknowledge_later(partial(setattr, sending, "answer", refusal.message))
        else:
            if master.alive:
                master.acknowledge_later(acknowledge)

    def _deliver_on(self, link, share):
        host, master = link.host, link.master
        while (
            link.to_master
            and link.master_end_open
            and master in self._masters()
            and self.chance.random() < share
        ):
            message = link.to_master.popleft()
            doubled = not isinstance(message, wire.Hello) and self.chance.random() < 0.05
            for _ in range(1 + doubled):
                master.receive(link, message)
        while link.to_agent and host.link is link and self.chance.random() < share:
            message = link.to_agent.popleft()
            if isinstance(message, wire.Order):
                self.old_orders.append((host, message))
            with self._agent(host):
                host.take(message)
        if not (link.agent_end_open and link.master_end_open) and master in self._masters():
            master.notice_break(link)
        if not (link.master_end_open and master.alive) and self.chance.random() < share:
            if host.link is link:
                host.drop_link()
            self.links.remove(link)

    def run_masters(self):
        for master in self._masters():
            before = {host.name: host.reach for host in master.state.hosts}
            master.advance()
            if master is self.master:
                self._check_blame(before)

    def _quietly(self, steps):
        for _ in range(steps):
            self.pass_time()
            for _ in range(2):
                self.run_hosts()
                self.deliver()
                for _ in range(4):
                    self.run_masters()

    # Users.

    def _ask(self, operation, *args):
        if self.master not in self._masters():
            return None
        with contextlib.suppress(Refusal):
            return self.master.apply(operation, *args) or True
        return None

    def submit(self):
        if self.all_leased and len(self.master.state.jobs) >= 4:
            # So that an orphan finds room elsewhere at once.
            return
        pick, name = self.chance.choice, f"job{next(self.numbers)}"
        shape = pick(
            [{}, {}, {"array": "1-3%2"}, {"pe": "mpi", "slots": 4}, {"gpus": 1}, {"use": {"licence": 1}}]
        )
        queue = pick(["normal", "normal", "orphans", "high"])
        queue, rerunnable = ("orphans", True) if self.all_leased else (queue, pick([True, False]))
        parent = (
            pick(list(self.acknowledged)[-5:]) if self.acknowledged and self.chance.random() < 0.25 else None
        )
        if parent and not self.stored()[parent].array:
            self.parents[name], shape["depend"] = parent, f"done({parent})"
        sent = files.SENT if self.chance.random() < 0.35 else None
        if sent:
            shape |= {"snapshot": sent.digest, "checkpoint": "ckpt", "warn": pick((None, "USR1@2s"))}
            rerunnable = True
        request = JobRequest(command=["work"], name=name, queue=queue, rerunnable=rerunnable, **shape)
        if job := self._ask(
            submission.submit,
            USER,
            request,
            self._recall(parse_condition(request.depend)) if request.depend else {},
            sent,
        ):
            self.master.acknowledge_later(partial(self.acknowledged.__setitem__, job.id, name))

    def act_on_job(self):
        live = [job for job in self.master.state.jobs.values() if not job.record.finished]
        if live:
            action = self.chance.choice(
                [actions.kill, actions.suspend, actions.resume, actions.resume, requeue.requeue_placed]
            )
            self._ask(action, USER, self.chance.choice(live))

    def _recall(self, condition):
        stored = self.stored()
        named = [stored.get(leaf.job) for leaf in leaves(condition)] if condition else []
        return {record.id: [Job(record)] for record in named if record and record.finished}

    def change_job(self):
        live = [job for job in self.master.state.jobs.values() if not job.record.finished]
        changes = [{"time": 5}, {"time": 500}, {"priority": 3}, {"queue": "high"}, {"slots": 2}]
        changes += [{"rerunnable": True}, {"rerunnable": False}]
        if live:
            self._ask(
                modify.modify, USER, self.chance.choice(live), JobChanges(**self.chance.choice(changes))
            )

    def requeue_finished(self):
        stored = self.stored()
        over = [record for record in stored.values() if record.finished and record.index is None]
        if over and not self.all_leased:
            record = self.chance.choice(over)
            elements = [
                Job(whole(x, lambda _: record)) for x in stored.values() if x.id.startswith(f"{record.id}.")
            ]
            job = Job(record)
            arguments = (job, elements, job.positions(), self._recall(record.condition))
            if self._ask(requeue.revive, USER, *arguments):
                self.requeues[record.number] += 1
                # What has succeeded starts from the beginning.
                for id in (x.id for x in stored.values() if x.number == record.number):
                    self.checkpoints.pop(id, None)

    def lock_or_unlock(self):
        name = self.chance.choice(self.hosts).name
        host, turn = self.master.state.hosts[name], next(self.numbers)
        self.locked[name], self._last_turn[name] = False, turn
        if self.chance.random() < 0.6:
            self._ask(locks.unlock, ADMIN, [host])
        elif self._ask(locks.lock, ADMIN, [host], LockRequest(evict=self.chance.random() < 0.3)):
            self.master.acknowledge_later(lambda: self.locked.update({name: self._last_turn[name] == turn}))

    def owner_acts(self):
        host = self.chance.choice(self.hosts)
        host.heat = self.chance.choice((0.0, 0.0, 60.0, 90.0))
        if host.table and host.settings and host.name in self.partitioned:
            host.lock_alone(self.chance.random() < 0.6)

    def reload(self):
        self.slots, self.within_limits = self.chance.choice((2, 3, 4)), False
        self._ask(configure.reload, self.compiled())

    # Faults.

    def _trouble(self, host):
        self.troubled.add(host.name)

    def kill_agent(self, host=None):
        host = host or self.chance.choice(self.hosts)
        self._trouble(host)
        host.kill_agent()

    def start_agents(self):
        for host in self.hosts:
            if host.table is None:
                host.start_agent()

    def reboot(self):
        """At the worst moment where there is one: a job has started, and the master has not heard."""
        self.run_hosts()
        parts = {host.name: host.parts for host in self.master.state.hosts}
        unheard = [
            host
            for host in self.hosts
            if any((part := parts[host.name].get(p.job)) and part.stage == "sent" for p in host.processes)
        ]
        self._trouble(host := self.chance.choice(unheard or self.hosts))
        host.reboot()

    def partition_or_heal(self):
        self._trouble(host := self.chance.choice(self.hosts))
        self.partitioned ^= {host.name}

    def fill_or_free_a_disk(self):
        host = self.chance.choice(self.hosts)
        host.disk_is_full = not host.disk_is_full
        if not host.disk_is_full:
            self._ask(locks.reopen, ADMIN, [self.master.state.hosts[host.name]])

    def fill_the_store(self):
        self.store_is_full = True
        self._quietly(self.chance.choice((2, 30)))
        self.store_is_full = False
        # A term that has ended, or is about to hear that it has, loads the store again.
        if self.master.was_refused:
            self.restart_master()

    def unmount_or_mount(self):
        host = self.chance.choice(self.hosts[:2])
        host.lacks_directory = not host.lacks_directory
        self.spoilt.add(host.name)

    def break_link(self):
        if self.links:
            link = self.chance.choice(self.links)
            link.to_master.clear(), link.to_agent.clear()
            link.agent_end_open = False
            if link.host.link is link:
                link.host.drop_link()

    def mangle_datagrams(self):
        self.datagrams = [
            datagram for datagram in self.datagrams for _ in range(self.chance.choice((0, 1, 2)))
        ]

    def replay_old_order(self):
        if self.old_orders:
            host, order = self.chance.choice(self.old_orders)
            if host.link and host.guard is None and host.heard_at:
                with self._agent(host):
                    host.take(order)

    def replay_old_save(self):
        """A request that was held up on a connection which its sender has given up."""
        if self.old_sendings:
            self._take_save(self.chance.choice(self.old_sendings[-6:]))

    def restart_master(self):
        self.master.kill()
        self.stalled_until = 0.0
        self.master = Master(self)
        self.check_store()

    def fail_over(self):
        """Worse than a lease allows: the old leader goes on for a while, unless a commit is refused."""
        self.replaced.append(self.master)
        self.master.serves_until, self.stalled_until = self.time + 3, 0.0
        self.master = Master(self)

    def stall_master(self):
        self.stalled_until = self.time + self.chance.choice((2, 10, 30))

    def step_clock(self):
        self.wall_offset += self.chance.choice((-3600, 3600))

    def long_quiet(self):
        self._quietly(self.chance.choice((10, 40, 130)))

    def strand_a_job(self):
        """Cuts off a host in the middle of a job, for longer than a lease."""
        self.start_agents()
        self.partitioned.clear()
        self._quietly(10)
        if busy := [host for host in self.hosts if host.processes]:
            self._trouble(host := self.chance.choice(busy))
            self.partitioned.add(host.name)
            self._quietly(100)

    # The two phases.

    def suffer(self, steps):
        chance = self.chance
        ordinary = {
            self.pass_time: 25,
            self.run_hosts: 40,
            partial(self.deliver, 0.8): 40,
            self.run_masters: 60,
        }
        ordinary |= {
            self.submit: 8,
            self.act_on_job: 3,
            self.change_job: 2,
            self.requeue_finished: 2,
            self.lock_or_unlock: 3,
            self.owner_acts: 3,
            self.start_agents: 4,
        }
        faults = {
            self.kill_agent: 2,
            self.reboot: 1,
            self.partition_or_heal: 2,
            self.break_link: 2,
            self.reload: 0.5,
        }
        faults |= {
            self.mangle_datagrams: 2,
            self.replay_old_order: 6,
            self.replay_old_save: 6,
            self.restart_master: 3,
            self.fail_over: 1,
        }
        faults |= {self.stall_master: 0.3, self.step_clock: 0.5, self.long_quiet: 0.7}
        faults |= {self.fill_or_free_a_disk: 1, self.fill_the_store: 0.4, self.unmount_or_mount: 1.5}
        # Each seed has only some kinds of fault, so that one kind does not always hide another.
        faults = {fault: weight for fault, weight in faults.items() if chance.random() < 0.7}
        if self.all_leased:
            faults[self.strand_a_job] = 0.7
        self.crash_rate = chance.choice((0.0, 0.0, 0.02))
        actions, weights = zip(*(ordinary | faults).items(), strict=True)
        for action in chance.choices(actions, weights, k=steps):
            action()
            if action in faults:
                self.faults[action.__name__] += 1
        self.check_store()

    def heal(self):
        self.partitioned, self.stalled_until, self.crash_rate, self.slots = set(), 0.0, 0.0, 3
        for master in self.replaced:
            master.kill()
        for host in self.hosts:
            host.disk_is_full = host.lacks_directory = False
        self.start_agents()
        self._quietly(10)
        state, self.locked = self.master.state, {}
        self.master.apply(configure.reload, self.compiled())
        self.master.apply(locks.unlock, ADMIN, list(state.hosts), True)
        self.master.apply(locks.reopen, ADMIN, list(state.hosts))
        for host in self.hosts:
            host.heat = 0.0
        for job in list(state.jobs.values()):
            if not job.record.finished:
                self.master.apply(actions.resume, ADMIN, lookup.in_memory(state, job.id))
        for _ in range(400):
            self._quietly(10)
            if not state.jobs and not any(host.journals or host.processes for host in self.hosts):
                break
        unfinished = {id: record.state for id, record in self.stored().items() if not record.finished}
        promise(not unfinished, f"all is healed, and these have not finished: {unfinished}")
        promise(
            not any(host.journals or host.processes for host in self.hosts), "a host has been left with a job"
        )
        promise(
            not any(state.pools.values()) and not any(h.slots_used for h in state.hosts),
            "something is still booked",
        )
        self.check_store()


def simulate(seed, steps=600):
    # In memory where that is possible: the commits are real, and so are their syncs.
    with tempfile.TemporaryDirectory(dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None) as directory:
        world = World(seed, directory)
        try:
            world.suffer(steps)
            world.heal()
            world.history = world.stored()
        except Exception as error:
            error.add_note(f"replay it with: scripts/soak --first {seed} --seeds 1")
            raise
        finally:
            for master in (world.master, *world.replaced):
                master.kill()
            world.store.close()
    return world
