"""A task's output through real pipes and files in memory, with agents that die at any system call."""

import asyncio
import contextlib
import os
import random

import pytest

from rmgr.model.errors import Refusal
from rmgr.model.reasons import Reason
from rmgr.model.records import Result
from rmgr_agent.jobs.tasks import held, streams
from rmgr_agent.keeper.streams import has_output, open_holds

DONE = Result(Reason("exit", value=0), exit_code=0)


class Killed(BaseException):
    pass


class Task:
    """It has the keeper's ends, of which each agent gets copies."""

    def __init__(self):
        self.ends, self.inlets, self.agent = {}, {}, None
        for name in ("stdout", "stderr"):
            self.ends[name], self.inlets[name] = os.pipe()
        open_holds(self.ends)

    def new_agent(self):
        if self.agent:
            self.agent.close()
        self.agent = streams.Streams("1-1", "main", lambda request: None)
        self.agent.connect({name: os.dup(fd) for name, fd in self.ends.items()}, None)
        self.agent.result = None if self.inlets else DONE
        return self.agent

    def write(self, data, name="stdout"):
        os.write(self.inlets[name], data)

    def end(self):
        while self.inlets:
            os.close(self.inlets.popitem()[1])
        self.agent.result = DONE


@pytest.fixture
def task():
    yield (task := Task())
    for fd in (*task.ends.values(), *task.inlets.values()):
        os.close(fd)


def run(task, story):
    async def whole():
        try:
            await story(task.new_agent())
        finally:
            task.agent.close()

    asyncio.run(asyncio.wait_for(whole(), 30))


def test_pieces_asked_for_ahead_release_nothing_and_outlive_the_agent(task):
    async def story(agent):
        task.write(b"one")
        assert (await agent.read(0, 0)).stdout == b"one"
        for ahead, data in ((1, b"two"), (2, b"three")):
            task.write(data)
            assert (await agent.read_ahead(0, ahead, 0)).stdout == data
        task.end()
        assert (await agent.read(0, 0)).stdout == b"one"
        pieces = [await task.new_agent().read(after, 0) for after in range(4)]
        assert [piece.stdout for piece in pieces] == [b"one", b"two", b"three", b""]
        assert [piece.finished for piece in pieces] == [False, False, False, True]
        assert not has_output(task.ends)

    run(task, story)


def test_requests_may_arrive_in_any_order(task):
    async def story(agent):
        task.write(b"one")
        assert (await agent.read(0, 60)).stdout == b"one"
        third, second = (asyncio.create_task(agent.read_ahead(0, ahead, 60)) for ahead in (2, 1))
        task.write(b"two")
        assert (await second).stdout == b"two"
        fifth = asyncio.create_task(agent.read_ahead(2, 2, 60))
        task.write(b"three")
        assert (await third).stdout == b"three"
        task.write(b"four")
        # It was sent before the last, which has released more.
        assert (await agent.read_ahead(1, 2, 60)).stdout == b"four"
        task.end()
        assert (await fifth).sequence == 2

    run(task, story)


def test_a_new_agent_writes_over_no_piece_that_is_still_held(task):
    async def story(agent):
        for ahead, data in enumerate((b"A", b"B", b"C")):
            task.write(data)
            await (agent.read_ahead(0, ahead, 0) if ahead else agent.read(0, 0))
        task.write(b"D")
        agent = task.new_agent()
        # It does not wait for pieces that the last agent gave.
        assert (await agent.read_ahead(0, 2, 600)).sequence == 0
        await agent.read(0, 0), await agent.read_ahead(0, 1, 0)
        agent = task.new_agent()
        assert [(await agent.read(after, 0)).stdout for after in range(4)] == [b"A", b"B", b"C", b"D"]

    run(task, story)


def test_a_piece_that_was_never_given_releases_nothing(task):
    async def story(agent):
        task.write(b"one")
        await agent.read(0, 0)
        for _ in range(2):
            with pytest.raises(Refusal, match="the last piece that was given is 1"):
                await task.agent.read(50, 0)
            task.new_agent()
        assert (await task.agent.read(0, 0)).stdout == b"one"

    run(task, story)


def test_a_request_that_comes_again_late_takes_nothing_new(task):
    async def story(agent):
        for after, data in enumerate((b"one", b"two")):
            task.write(data)
            await agent.read(after, 0)
        await agent.read(2, 0)
        task.write(b"three")
        assert (await agent.read(0, 0)).sequence == 2
        assert (await agent.read(2, 0)).stdout == b"three"

    run(task, story)


@pytest.mark.parametrize("seed", range(20))
def test_each_byte_comes_once_at_whichever_system_call_an_agent_dies(task, monkeypatch, seed):
    dice, deaths = random.Random(seed), []

    class Mortal:
        def __getattr__(self, name):
            if name in ("pwrite", "pread", "lseek", "ftruncate", "splice") and dice.random() < 0.03:
                deaths.append(name)
                raise Killed
            return getattr(os, name)

    async def ask(after, ahead):
        with monkeypatch.context() as patch, contextlib.suppress(Killed):
            patch.setattr(held, "os", Mortal())
            patch.setattr(streams, "os", Mortal())
            patch.setattr(streams, "_REFILL_SECONDS", 0)
            return await (task.agent.read_ahead(after, ahead, 0) if ahead else task.agent.read(after, 0))
        task.new_agent()
        return None

    async def story(_):
        written, read = ({"stdout": b"", "stderr": b""} for _ in range(2))
        after, arrived = 0, {}
        for turn in range(5000):
            if turn < 200:
                task.write(data := dice.randbytes(dice.randrange(100)), name := dice.choice(list(written)))
                written[name] += data
            elif turn == 200:
                task.end()
            piece = await ask(after, ahead := dice.randrange(3))
            # Some replies are lost.
            if piece and piece.sequence == after + ahead + 1 and dice.random() < (0.8 if seed % 2 else 0.3):
                arrived[piece.sequence] = piece
            while piece := arrived.pop(after + 1, None):
                after += 1
                read = {name: data + getattr(piece, name) for name, data in read.items()}
                if piece.finished:
                    assert read == written and deaths
                    return
        pytest.fail("the output never ended")

    run(task, story)
