"""Lays a step's tasks out over what other steps have left of its job's hosts."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from rmgr.model.errors import Refusal, invalid
from rmgr.model.limits import MAX_STEP_TASKS
from rmgr.model.placement import Share, place_tasks
from rmgr.model.records import JobRecord, Part, StepPart, StepRecord
from rmgr.model.steps import StepRequest


class _Room(NamedTuple):
    part: Part
    gpus: list[int]
    tasks: int


class Sharing:
    def __init__(self, record: JobRecord, request: StepRequest, parts: list[Part]) -> None:
        self._request, self._parts = request, parts
        needs = record.needs
        self._size = request.cpus_per_task or needs.task_slots
        self.gpus_each = request.gpus_per_task or (needs.gpus_per_task if request.gpus is None else None)
        # Memory that is given for each slot goes with the slots.
        self._shares_memory = not needs.mem_per_slot
        self._most_by_host = {pick.name: pick.max_slots for pick in needs.hosts}
        self._as_the_job = not (request.tasks or request.cpus_per_task or request.tasks_per_host)
        if (request.host_count or 0) > len(parts):
            raise invalid(f"the step asks for {request.host_count} hosts, and can have {len(parts)}")
        if request.tasks and request.tasks < (request.host_count or 0):
            raise invalid(f"{request.tasks} tasks are too few for {request.host_count} hosts")

    def _room(self, part: Part, taken: list[StepPart]) -> _Room:
        request = self._request
        gpus = sorted(set(range(len(part.gpus))).difference(*(it.gpus for it in taken)))
        tasks = (part.slots - sum(it.slots for it in taken)) // self._size
        if request.oversubscribe and not taken:
            tasks = max(tasks, 1)
        if self.gpus_each:
            tasks = min(tasks, len(gpus) // self.gpus_each)
        elif len(gpus) < (len(part.gpus) if request.gpus is None else request.gpus):
            tasks = 0
        if sum(it.mem for it in taken) + self._mem(part) > part.mem or (taken and request.share == "hosts"):
            tasks = 0
        if self._as_the_job:
            tasks = tasks if tasks >= (part.tasks or part.slots) else 0
            tasks = min(tasks, part.tasks or part.slots)
        if (each := request.tasks_per_host) and not request.oversubscribe:
            tasks = min(tasks, each) if request.tasks or tasks >= each else 0
        return _Room(part, gpus, tasks)

    def _mem(self, part: Part) -> int:
        return (self._request.mem_per_host or part.mem) if part.mem and self._shares_memory else 0

    def among(self, holders: Sequence[StepRecord]) -> tuple[StepPart, ...]:
        request, taken = self._request, defaultdict[str, list[StepPart]](list)
        for held in (part for step in holders for part in step.parts):
            taken[held.host].append(held)
        rooms = [room for part in self._parts if (room := self._room(part, taken[part.host])).tasks]
        count = request.host_count or (0 if request.tasks else len(self._parts))
        if not rooms or len(rooms) < count:
            raise Refusal(
                "over_limit", "the step asks for more slots, memory or GPUs than the job has on its hosts"
            )
        if count:
            if sum(room.tasks for room in rooms[:count]) < (request.tasks or 0):
                largest = sorted(rooms, key=lambda room: -room.tasks)[:count]
                rooms = [room for room in rooms if room in largest]
            rooms = rooms[:count]
        ranks: dict[str, list[int]] = {room.part.host: [] for room in rooms}
        for rank, host in enumerate(self._hosts_of_ranks(rooms)):
            ranks[host].append(rank)
        return tuple(self._part(room, ranks[room.part.host]) for room in rooms if ranks[room.part.host])

    def _hosts_of_ranks(self, rooms: list[_Room]) -> list[str]:
        request, each = self._request, self._request.tasks_per_host
        tasks = request.tasks or (each * len(rooms) if each else sum(room.tasks for room in rooms))
        if tasks > MAX_STEP_TASKS:
            raise Refusal("over_limit", f"{tasks} tasks are over a step's limit of {MAX_STEP_TASKS}")
        shares = [Share(it.part.host, min(it.tasks, each or it.tasks), self._most(it)) for it in rooms]
        # To fill the first hosts could leave the last with none.
        by_slot = request.map_by == "slot" and not request.host_count
        hosts = place_tasks(shares, tasks, "slot" if by_slot else "node", request.oversubscribe)
        if by_slot or request.map_by == "node":
            return hosts
        counts = Counter(hosts)
        return [share.host for share in shares for _ in range(counts[share.host])]

    def _most(self, room: _Room) -> int | None:
        """When it oversubscribes."""
        bounds = [self._request.tasks_per_host, self._most_by_host.get(room.part.host)]
        bounds.append(len(room.gpus) // self.gpus_each if self.gpus_each else None)
        return min(filter(None, bounds), default=None)

    def _part(self, room: _Room, ranks: list[int]) -> StepPart:
        request, part = self._request, room.part
        slots = min(part.slots, len(ranks) * self._size) if request.share == "exact" else part.slots
        gpus = room.gpus[: len(ranks) * self.gpus_each if self.gpus_each else request.gpus]
        return StepPart(part.host, len(ranks), tuple(ranks), slots, self._mem(part), tuple(gpus))
