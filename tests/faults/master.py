"""A simulated master: the real core and the real store, with settling, committing and acting as separate steps."""

from collections import deque

import msgspec

from rmgr.core.cluster import Cluster
from rmgr.core.invariants import check_invariants
from rmgr.core.jobs import falsestarts
from rmgr.core.ops import liveness, reports
from rmgr.model.clock import Now
from rmgr.store.batch import encode_effects
from rmgr.wire import messages as wire

_decode = msgspec.msgpack.Decoder(wire.FromMaster).decode
_TAKERS = {
    wire.Report: reports.take_report,
    wire.TrialReport: falsestarts.take_trial_report,
    wire.Vector: liveness.take_vector,
}


class Link:
    """Delivers in order, or breaks. Each end learns of a break in its own time."""

    def __init__(self, host, master, number):
        self.host, self.master, self.number = host, master, number
        self.to_master, self.to_agent = deque(), deque()
        self.agent_end_open = self.master_end_open = True


class Master:
    def __init__(self, world):
        self.world = world
        self._clock_offset = world.chance.uniform(0, 1000)
        self.epoch = world.store.raise_epoch()
        self.cluster = Cluster(world.compiled(), self.now, world.store.load(), self.epoch)
        self.links = {}
        self.alive = True
        # The number of each host's newest link, whose key its datagrams must have.
        self.sessions = {}
        self.last_round = world.time
        # Called once all that has been applied so far is committed.
        self.waiting = []
        self.flushing = None

    @property
    def now(self):
        return Now(self.world.time + self._clock_offset, self.world.wall)

    @property
    def state(self):
        return self.cluster.state

    def apply(self, operation, *args):
        try:
            return self.cluster.apply(self.now, operation, *args)
        finally:
            self._work_links()

    def _work_links(self):
        for number, message in self.cluster.take_link_work():
            if message is not None:
                self.send(number, [message])
            elif link := self.links.pop(number, None):
                link.master_end_open = False

    def send(self, number, messages):
        if link := self.links.get(number):
            link.to_agent.extend(_decode(msgspec.msgpack.encode(message)) for message in messages)

    def acknowledge_later(self, acknowledge):
        self.waiting.append(acknowledge)

    def run_round(self):
        late, self.last_round = self.world.time - self.last_round - 1, self.world.time
        self.apply(liveness.run_round, late)

    def receive(self, link, message):
        host = self.state.hosts[link.host.name]
        if isinstance(message, wire.Hello):
            self.links[link.number], self.sessions[host.name] = link, link.number
            self.send(link.number, [wire.Session(1, self.epoch, link.number, b"")])
            self.apply(liveness.open_link, host, link.number, message)
        elif host.link == link.number:
            self.apply(_TAKERS[type(message)], host, message)

    def notice_break(self, link):
        link.master_end_open = False
        if (host := self.state.hosts[link.host.name]).link == link.number:
            self.apply(liveness.close_link, host)

    def advance(self):
        """One of the three steps of a flush. A crash can fall between any two."""
        self.flushing = self.flushing or self._flush()
        if next(self.flushing, "done") == "done":
            self.flushing = None

    def _flush(self):
        effects, waiting, self.waiting = self.cluster.settle(self.now), self.waiting, []
        self._work_links()
        check_invariants(self.state, self.world.within_limits)
        batch = encode_effects(effects)
        self.before_commit(effects)
        yield
        if self.epoch != self.world.master.epoch and effects.needs_commit():
            # The store refuses a master that has been replaced.
            self.alive = False
            return
        if effects.needs_commit() and self.world.store_is_full:
            # Its term is over, and it loads the store again once there is room.
            self.alive = False
            return
        if effects.needs_commit():
            self.world.store.commit(batch)
        yield
        for number, messages in effects.messages.items():
            self.send(number, messages)
        for acknowledge in waiting:
            acknowledge()
        self.cluster.committed(effects)

    def before_commit(self, effects):
        """Where a planted bug acts too early."""
