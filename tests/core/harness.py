"""A cluster on a virtual clock, so that a test of the core is a few lines.

Every step runs until the master and the agents are quiet, and then checks the invariants, and that the
store holds what the master does.
"""

import itertools
import math
from contextlib import contextmanager
from datetime import UTC, datetime

import msgspec
import pytest

from rmgr.core.cluster import Cluster
from rmgr.core.invariants import check_invariants
from rmgr.core.jobs import lookup, pending
from rmgr.core.ops import adoption, configure, liveness, locks, membership, requeue, submission, tokens
from rmgr.core.ops.access import Caller
from rmgr.core.scheduler.explain import explain
from rmgr.core.state.config import CompiledConfig
from rmgr.core.state.job import Blob
from rmgr.core.work import at_once
from rmgr.model.clock import Now
from rmgr.model.conditions import leaves, parse_condition
from rmgr.model.configfile import parse_config
from rmgr.model.errors import Refusal
from rmgr.model.requests import JobRequest, JoinTokenRequest, LockRequest
from rmgr.wire.messages import Join
from tests.core.fakes import FakeAgent, FakeStore

G = 2**30
ADMIN = Caller("root", "admin")
ADA, BOB = Caller("ada", "user"), Caller("bob", "user")
MONDAY_NOON = datetime(2024, 1, 1, 12, tzinfo=UTC).timestamp()


@contextmanager
def refused(code, text=""):
    with pytest.raises(Refusal) as caught:
        yield
    assert caught.value.code == code, caught.value.message
    assert text in caught.value.message


class Lab:
    def __init__(self, config="", hosts="a", hooks=None, master_settings=None, **machine):
        self.mono, self.wall = 1000.0, MONDAY_NOON
        self.config, self.hooks, self.master_settings = config, hooks, master_settings
        self.store = FakeStore()
        self.agents = {}
        self.events, self.warnings = [], []
        self.within_limits = True
        self._numbers = itertools.count(1)
        self.cluster = Cluster(self._compiled(config), self.now, master_settings=master_settings)
        for name in hosts.split():
            self.join(name, **machine)

    def _compiled(self, text):
        return CompiledConfig(parse_config(text), text, hooks=self.hooks)

    @property
    def now(self):
        return Now(self.mono, self.wall)

    @property
    def state(self):
        return self.cluster.state

    def apply(self, operation, *args, **kwargs):
        """Without drawing the consequences, so that several things can happen at once."""
        return self.cluster.apply(self.now, operation, *args, **kwargs)

    def do(self, operation, *args, **kwargs):
        try:
            return self.apply(operation, *args, **kwargs)
        finally:
            self.settle()

    def turn(self):
        """One commit, and the agents' answers to it. Whether more is to come."""
        effects = self.cluster.settle(self.now)
        self.store.commit(effects)
        self.cluster.committed(effects)
        self.events += effects.events
        self.warnings += effects.warnings
        linked = {agent.link: agent for agent in self.agents.values()}
        sent = [(link, message) for link, messages in effects.messages.items() for message in messages]
        sent += self.cluster.take_link_work()
        for link, message in sent:
            if link in linked:
                linked[link].receive(message)
        spoke = [agent.speak() for agent in self.agents.values()]
        return bool(sent or any(spoke) or self.cluster.has_work())

    def settle(self):
        for _ in range(1000):
            if not self.turn():
                check_invariants(self.state, self.within_limits)
                self.store.check_against(self.state)
                return
        raise AssertionError("the cluster does not come to rest")

    # Time, and the master

    def tick(self, seconds=1, step=1):
        """One round each `step`, in which every agent that can sends its load."""
        for _ in range(math.ceil(seconds / step)):
            self.skip(step)
            self.apply(liveness.run_round)
            for agent in self.agents.values():
                agent.send_load()
            self.settle()

    def skip(self, seconds):
        """Time passes, and nothing runs."""
        self.mono += seconds
        self.wall += seconds
        for agent in self.agents.values():
            agent.pass_time(seconds)

    def restart(self, down_for=0, reconnect=True):
        self.skip(down_for)
        # A monotonic clock means nothing to another process.
        self.mono += 12345
        epoch = self.state.epoch + 1
        self.cluster = Cluster(
            self._compiled(self.config), self.now, self.store.snapshot(), epoch, self.master_settings
        )
        linked = [agent for agent in self.agents.values() if agent.link]
        for agent in linked:
            agent.link = None
        self.settle()
        for agent in linked if reconnect else ():
            self.connect(agent.name)

    def reload(self, config):
        self.within_limits = False
        self.do(configure.reload, self._compiled(config))
        self.config = config

    # Hosts

    def host(self, name):
        return self.state.hosts[name]

    def status(self, name):
        return self.host(name).status(self.wall)

    def join_token(self, **request):
        secret = f"secret{next(self._numbers)}"
        self.do(tokens.create_for_joining, ADMIN, JoinTokenRequest(**request), secret)
        return secret

    def join(self, name, secret=None, **machine):
        self.do(membership.join, Join(name, secret or self.join_token(), f"key{next(self._numbers):032}"))
        self.agents[name] = FakeAgent(self, name, **machine)
        self.connect(name)

    def connect(self, name, **hello):
        self.agents[name].connect(next(self._numbers), **hello)
        self.settle()
        if (host := self.host(name)).strays:
            self.do(adoption.adopt, host, {id: self.job(id) for id in adoption.wanted(host)})

    def cut(self, name, silent=True):
        """Breaks the link. Datagrams stop too, unless `silent` is false."""
        self.agents[name].link, self.agents[name].silent = None, silent
        self.do(liveness.close_link, self.host(name))

    def lose(self, name):
        self.cut(name)
        while self.status(name) != "unavail":
            self.tick()

    def reboot(self, name):
        self.agents[name].reboot()
        self.connect(name)

    def load(self, name="a", **values):
        """None makes an index unknown."""
        agent = self.agents[name]
        agent.load = {index: value for index, value in (agent.load | values).items() if value is not None}
        agent.send_load()
        self.settle()

    def lock(self, name="a", by=ADMIN, **request):
        self.do(locks.lock, by, [self.host(name)], LockRequest(**request))

    def unlock(self, name="a", by=ADMIN, everyones=False):
        self.do(locks.unlock, by, [self.host(name)], everyones)

    def close(self, name="a", by=ADMIN, reason=None):
        self.do(locks.close, by, [self.host(name)], reason)

    def open(self, name="a", by=ADMIN):
        self.do(locks.reopen, by, [self.host(name)])

    # Jobs

    def enqueue(self, by=ADA, **request):
        """Submits without settling."""
        request = JobRequest(**{"command": ["work"], **request})
        recalled = {}
        if request.depend:
            recalled = self.recall(parse_condition(request.depend))
        return self.apply(submission.submit, by, request, recalled).id

    def recall(self, condition):
        """The finished jobs that it names. Of those with a name, only the last, and only if none is live."""
        named = {leaf.job for leaf in leaves(condition)} if condition else ()
        found = {name: self.store.recall(name) for name in named if name and name not in self.state.jobs}
        live = {name for names in self.state.named.values() for name in names}
        return {
            name: [job] for name, job in found.items() if job and job.record.finished and name not in live
        }

    def requeue(self, id, by=ADA, **options):
        """A finished job, or all the finished elements of an array."""
        job = self.job(id)
        job.env = job.env or (job.record.launch.env and Blob(self.store.blobs[job.record.launch.env]))
        elements = [self.store.recall(each) for each in self.store.jobs if each.startswith(f"{id}.")]
        recalled = self.recall(job.record.condition)
        return self.do(requeue.revive, by, job, elements, job.array and job.positions(), recalled, **options)

    def submit(self, by=ADA, **request):
        try:
            return self.enqueue(by, **request)
        finally:
            self.settle()

    def submit_many(self, count, by=ADA, **request):
        ids = [self.enqueue(by, **request) for _ in range(count)]
        self.settle()
        return ids

    def job(self, id):
        return lookup.in_memory(self.state, id) or self.store.recall(id)

    def record(self, id):
        return self.job(id).record

    def act(self, operation, id, *args, by=ADA):
        return self.do(operation, by, self.job(id), *args)

    def finish(self, *ids, **result):
        """The jobs' commands end, all at once."""
        for id in ids:
            self.agents[self.record(id).parts[0].host].end(id, **result)
        self.settle()

    def states(self, *ids):
        return " ".join(self.record(id).state for id in ids)

    def reasons(self, id):
        """The codes, with the index in place of `load`."""
        return [reason.index if reason.code == "load" else reason.code for reason in self.record(id).reasons]

    def where(self, id):
        return {part.host: part.slots for part in self.record(id).parts}

    def outcome(self, id):
        record = self.record(id)
        return record.state, record.result and record.result.reason.code

    def explain(self, id):
        job = self.job(id)
        klass = self.state.line.class_of[job]
        return at_once(explain(self.state, self.cluster.memo, klass, klass.first() is job))

    def why(self, id):
        """The first reason for which the job is pending."""
        job = self.job(id)
        own = pending.own_obstacles(self.state, job)
        return own[0] if own else pending.array_limit(job) or self.explain(id).reason

    def starts(self, id):
        """How often an agent has run the job's command."""
        return sum(agent.spawned.count(id) for agent in self.agents.values())

    def told(self, type):
        return [event.subject for event in self.events if event.type == type]


def toml(cluster=None, **tables):
    """`toml(queues={"low": {...}})` as text, for a configuration that a test computes."""

    def value(item):
        if isinstance(item, dict):
            return "{" + ", ".join(f'"{key}" = {value(inner)}' for key, inner in item.items()) + "}"
        return msgspec.json.encode(item).decode()

    return "\n".join(
        f"{name} = {value(table)}" for name, table in {"cluster": cluster or {}, **tables}.items()
    )
