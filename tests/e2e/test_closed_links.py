"""The master seldom looks for cycles, so a connection that has closed must be freed without that."""

import asyncio
import gc

import uvloop

from rmgr.commands.serving import serving
from rmgr.master.agents.links import AgentConnection
from rmgr.master.listeners import bind_listeners
from rmgr.master.master import Options
from rmgr.wire import messages as wire
from rmgr_agent import joining


def test_a_closed_connection_leaves_nothing_behind(tmp_path):
    uvloop.run(open_and_close(tmp_path))


async def open_and_close(tmp_path):

    def connections():
        return sum(isinstance(each, AgentConnection) for each in gc.get_objects())

    async with serving(Options(str(tmp_path)), lambda _: bind_listeners("127.0.0.1", 0, None)) as master:
        gc.collect()
        gc.disable()
        try:
            for _ in range(5):
                answer, _, writer = await joining.greet(master.agent_address, None, wire.GetCa())
                assert isinstance(answer, wire.Ca)
                writer.transport.abort()
            async with asyncio.timeout(20):
                while connections():
                    await asyncio.sleep(0.01)
        finally:
            gc.enable()
