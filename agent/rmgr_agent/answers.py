"""The agent's answers to its master's questions."""

from __future__ import annotations

from rmgr.model.errors import Refusal
from rmgr.wire import messages as wire
from rmgr_agent.jobs.ports.forwarders import Forwarders
from rmgr_agent.jobs.runner import Runner
from rmgr_agent.jobs.use import measure_use
from rmgr_agent.meter import Meter


async def reply_to(
    question: wire.Question,
    runner: Runner,
    forwarders: Forwarders,
    meter: Meter,
    settings: wire.Settings | None,
) -> wire.Reply:
    reply, tasks = wire.Reply(question.number), runner.tasks
    try:
        match question:
            case wire.Query() if settings:
                reply.answers = meter.answer(question.names, settings)
            case wire.AskUse():
                reply.uses = await measure_use(runner)
            case wire.AskStats():
                reply.report = runner.report_now(question)
            case wire.ReadLog():
                reply.log = await tasks.read_log(question)
            case wire.OpenPort():
                await forwarders.open(question)
            case wire.StartTask():
                tasks.start(question)
            case wire.ReadTask():
                reply.output = await tasks.read(question)
            case wire.WriteTask():
                reply.taken = await tasks.streams(question).write(question)
            case wire.ControlTask():
                tasks.control(question)
    except Refusal as refusal:
        reply.error_code, reply.error = refusal.code, refusal.message
    return reply
