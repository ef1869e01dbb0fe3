"""The attempts that the keeper holds, and how their events reach the journals and the agent."""

from __future__ import annotations

from rmgr_agent.keeper import strays
from rmgr_agent.keeper.agentlink import AgentLink
from rmgr_agent.keeper.channel import encode_line
from rmgr_agent.keeper.wards import Ward

TYPE_CHECKING = False
if TYPE_CHECKING:
    from rmgr_agent.keeper.protocol import JournalEvent, StreamsOffered


class Register:
    def __init__(self, spool: str, agent: AgentLink, reapers: list[int]) -> None:
        self.spool = spool
        self._agent = agent
        self.attempts: dict[str, Ward] = {}
        # Those with events that the disk has refused.
        self.backlog: set[Ward] = set()
        self._orphans = strays.Orphans()
        self._orphans.reapers = reapers

    def attempt(self, name: str) -> Ward:
        if name not in self.attempts:
            self.attempts[name] = Ward(self.spool, name, self._orphans)
        return self.attempts[name]

    def forget(self, attempt: Ward) -> None:
        del self.attempts[attempt.name]
        self.backlog.discard(attempt)
        attempt.close()

    def write_backlog(self) -> None:
        for attempt in list(self.backlog):
            self._write(attempt)

    def _write(self, attempt: Ward, *lines: bytes) -> None:
        attempt.write(*lines)
        if attempt.unwritten:
            self.backlog.add(attempt)
        else:
            self.backlog.discard(attempt)

    def tell(self, attempt: Ward, event: JournalEvent, write: bool = True) -> None:
        line = encode_line(event)
        # A process that was frozen or stuck may end after its attempt has been forgotten.
        if self.attempts.get(attempt.name) is attempt:
            if write:
                self._write(attempt, line)
            if event["event"] != "deadline":
                self.pass_on(attempt, line)

    def pass_on(self, attempt: Ward, line: bytes) -> None:
        attempt.events.append(line)
        self._agent.send_encoded(line)

    def offer_streams(self, attempt: Ward, process: str) -> None:
        ends = attempt.streams[process]
        offer: StreamsOffered = {
            "attempt": attempt.name,
            "process": process,
            "event": "streams",
            "names": list(ends),
        }
        self._agent.send(offer, list(ends.values()))

    def tell_everything(self) -> None:
        """To an agent that has just connected."""
        for attempt in self.attempts.values():
            for process in attempt.streams:
                self.offer_streams(attempt, process)
            for line in attempt.events:
                self._agent.send_encoded(line)
            if attempt.progress:
                self._agent.send({"attempt": attempt.name, "event": "progress", "progress": attempt.progress})
            elif not attempt.events:
                # Or one that was taken over, and has been removed since, would never be forgotten.
                self._agent.send({"attempt": attempt.name, "event": "held", "process": ""})
