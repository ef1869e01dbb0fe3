"""The core's test cluster on a real store."""

import msgspec

from rmgr.model.records import JobRecord
from rmgr.store.batch import encode_effects
from rmgr.store.elements import whole
from tests.core.fakes import FakeStore
from tests.core.harness import BOB, Lab


class Both(FakeStore):
    """The fake says what the real one should hold."""

    def __init__(self, real):
        super().__init__()
        self.real = real

    def commit(self, effects):
        super().commit(effects)
        self.real.commit(encode_effects(effects))

    def read_back(self):
        """After the real store has been replaced."""
        execute = self.real.connection.execute
        jobs = [msgspec.msgpack.decode(body, type=JobRecord) for (body,) in execute("SELECT body FROM jobs")]
        arrays = {job.number: job for job in jobs if job.array}
        self.jobs = {job.id: msgspec.msgpack.encode(whole(job, arrays.get)) for job in jobs}
        self.records = {(kind, key): bytes(body) for kind, key, body in execute("SELECT * FROM records")}


def lab_on(store, config="", hosts="a"):
    store.raise_epoch()
    lab = Lab(config, hosts="")
    lab.store = Both(store)
    for name in hosts.split():
        lab.join(name)
    return lab


def fill(lab):
    """Jobs 1 to 6 on host a, with four slots: done, failed, running, a half-run array, held, dependent."""
    lab.finish(lab.submit(name="first", env={"KEPT": "1"}))
    lab.finish(lab.submit(by=BOB, name="50%_é"), code=3)
    lab.submit(name="long", command=[], script="#!/bin/sh\nsleep 1000\n", env={"A": "b"}, rerunnable=True)
    lab.submit(name="sweep", array="1-10")
    lab.finish("4.1")
    lab.submit(name="later", hold=True)
    lab.submit(name="after", depend="done(3)")
    lab.lock("a", reason="mine")
    return lab
