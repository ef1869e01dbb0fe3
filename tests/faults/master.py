"""A simulated master: the real term, port, core and store, on an event loop that runs a turn at a time.

A commit reaches the disk in one step, and the term hears of it in the next. A crash can fall between any two.
"""

import asyncio
from collections import deque

import msgspec

from rmgr.core.cluster import Cluster
from rmgr.core.invariants import check_invariants
from rmgr.master.term import Term
from rmgr.master.termport import TermPort
from rmgr.model.clock import Now
from rmgr.model.errors import Refusal
from rmgr.store.database import StoreError
from rmgr.wire import messages as wire

_decode = msgspec.msgpack.Decoder(wire.FromMaster).decode


class Link:
    """Delivers in order, or breaks. Each end learns of a break in its own time."""

    def __init__(self, host, master, number):
        self.host, self.master, self.number = host, master, number
        self.to_master, self.to_agent = deque(), deque()
        self.agent_end_open = self.master_end_open = True
        self._unhurried = []

    def send(self, messages):
        messages, self._unhurried = [*messages, *self._unhurried], []
        # A master that has been replaced knows by its lease that it must not ping.
        leads = self.master is self.master.world.master
        for message in messages if self.master_end_open else ():
            if leads or not isinstance(message, wire.Ping):
                self.to_agent.append(_decode(msgspec.msgpack.encode(message)))

    def send_with_next(self, messages):
        self._unhurried += messages

    def close(self):
        self.master_end_open = False


class SteppedLoop(asyncio.BaseEventLoop):
    """It has no sockets, never sleeps, and its time is the world's."""

    def __init__(self, time):
        super().__init__()
        self.time, self._selector = time, self

    def select(self, timeout):
        return []

    def _process_events(self, events):
        pass

    def turn(self):
        self.stop()
        self.run_forever()


class CheckedCluster(Cluster):
    def settle(self, now):
        effects = super().settle(now)
        check_invariants(self.state, self.world.within_limits)
        return effects


class StrictTerm(Term):
    """A real master survives a fault in the core. Here it fails the seed."""

    error = None

    def _fault(self, error):
        self.error = None if isinstance(error, StoreError) else error
        self.end(str(error))


class Master:
    def __init__(self, world):
        self.world = world
        self._clock_offset = world.chance.uniform(0, 1000)
        self.epoch = world.store.raise_epoch()
        self.loop = SteppedLoop(lambda: self.now.mono)
        cluster = CheckedCluster(world.compiled(), self.now, world.store.load(), self.epoch)
        cluster.world = world
        self.term = StrictTerm(cluster, self._commit, clock=lambda: self.now, loop=self.loop)
        self.port = TermPort(self.term, read=None)
        # The batch that is being committed, until it is on disk; and the future that will say so.
        self._batch = self._committed = None
        self._waiting = []
        self.killed = self.was_refused = False

    @property
    def now(self):
        return Now(self.world.time + self._clock_offset, self.world.wall)

    @property
    def state(self):
        return self.term.state

    @property
    def alive(self):
        if self.term.error:
            raise self.term.error
        return not (self.killed or self.term.failure)

    def kill(self):
        """With no word to anyone."""
        self.killed = True
        for coroutine, _, _ in self._waiting:
            coroutine.close()
        if self._committed and self._committed.done():
            self._committed.exception()
        self.loop.close()

    def apply(self, operation, *args):
        return self._unless_over(self.term.apply, operation, *args)

    def _unless_over(self, call, *args):
        try:
            return call(*args)
        except Refusal:
            if self.alive:
                raise
            return None

    def acknowledge_later(self, acknowledge):
        """As a route does: once the term says that all so far is on disk."""
        coroutine = self.term.committed()
        try:
            self._waiting.append((coroutine, coroutine.send(None), acknowledge))
        except StopIteration:
            acknowledge()

    def receive(self, link, message):
        if isinstance(message, wire.Hello):
            self._unless_over(self.port.open_link, link, link.number, b"", message)
        else:
            self._unless_over(self.port.take, link.number, message)

    def receive_datagram(self, number, vector):
        if number in self.port.signers:
            self._unless_over(self.port.take_vectors, [(number, vector)])

    def notice_break(self, link):
        link.close()
        self.port.link_closed(link.number)

    def _commit(self, batch):
        self._batch, self._committed = batch, self.loop.create_future()
        return self._committed

    def advance(self):
        """The disk's step if it has one to take, and else a turn of the event loop."""
        if self._batch:
            self._write()
            return
        if self._committed and not self._committed.done():
            self._committed.set_result(None)
        self.loop.turn()
        for waiting in [each for each in self._waiting if each[1].done()]:
            self._waiting.remove(waiting)
            coroutine, waiter, acknowledge = waiting
            coroutine.close()
            if not waiter.exception():
                acknowledge()

    def _write(self):
        batch, self._batch = self._batch, None
        if self.epoch != self.world.master.epoch:
            self._committed.set_exception(StoreError("the store has gone on under another master"))
        elif self.world.store_is_full:
            self.was_refused = True
            self._committed.set_exception(StoreError("the disk is full"))
        else:
            self.world.store.commit(batch)
