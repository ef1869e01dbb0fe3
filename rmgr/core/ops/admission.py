"""Whether what a job asks for is accepted: by its queue, and by the limits on its user and its project."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from typing import TypeVar

from msgspec.structs import asdict, replace

from rmgr.core.ops import access, modes, reservations
from rmgr.core.ops.access import Caller
from rmgr.core.state.classes import FREE_SLOTS, Rule, rule_of, smallest_shape
from rmgr.core.state.facts import State
from rmgr.core.state.hosts import Host
from rmgr.core.state.limits import UNITS, Holder, Limit, holders
from rmgr.core.state.queues import Queue
from rmgr.model.config import Amounts
from rmgr.model.errors import Refusal, invalid, nearest, quoted
from rmgr.model.hostfile import split_hosts
from rmgr.model.kinds import HostLimit
from rmgr.model.limits import MAX_CHOICES, MAX_HOSTS
from rmgr.model.records import Choice, HostPick, JobRecord, Launch, Needs
from rmgr.model.units import MAX_BYTES, format_value
from rmgr.model.warning import parse_warning
from rmgr.policy.expression import compile_expression

_UNBOUNDED = Amounts()
T = TypeVar("T")


def find_queue(state: State, name: str) -> Queue:
    if name not in state.queues:
        raise Refusal("not_found", f"there is no queue {quoted(name)}{nearest(name, state.queues)}")
    return state.queues[name]


def find_queues(state: State, names: str) -> list[Queue]:
    queues = [find_queue(state, name.strip()) for name in names.split(",")]
    if len(queues) > MAX_CHOICES:
        raise Refusal("over_limit", f"a job may name {MAX_CHOICES} queues")
    return list(dict.fromkeys(queues))


def among(queues: Sequence[T], admit: Callable[[T], Choice]) -> list[Choice]:
    """Those that would take the job. It is refused only if none would."""
    choices, refusals = [], []
    for queue in queues:
        try:
            choices.append(admit(queue))
        except Refusal as refusal:
            refusals.append(refusal)
    if not choices:
        raise Refusal(refusals[0].code, "; ".join(dict.fromkeys(it.message for it in refusals)))
    return choices


def check_entry(queue: Queue, owner: Caller) -> None:
    config = queue.config
    if not queue.enabled:
        raise Refusal("queue_disabled", f"queue {queue.name} is disabled and accepts no jobs")
    if not access.admits(owner, config.users, config.deny_users):
        raise Refusal(
            "forbidden", f"{owner.user} may not use queue {queue.name}: see its users and deny_users"
        )


def check_room(
    state: State,
    queue: Queue,
    owner: Caller,
    project: str | None,
    jobs: int,
    counted: JobRecord | None = None,
) -> None:
    """For so many more pending jobs. With `counted`, they are pending already, in that job's queue and project."""
    had = holders(counted.queue, counted.user, counted.project) if counted else []
    for limit in state.compiled.limits.on(queue.name, owner.user, owner.groups, project):
        what, holder = limit.pool[0], limit.pool[1:]
        if what == "pending" and holder not in had:
            count = state.pools[limit.pool] + _returning(state, holder) + jobs
            if count > limit.most:
                raise Refusal(
                    "over_limit", f"{limit.setting} is {limit.most}, and {count} jobs would be pending"
                )


def _returning(state: State, holder: Holder) -> int:
    """They will be pending once their grace is over."""
    records = (job.record for job in state.returning)
    return sum(it.state != "pending" and holder in holders(it.queue, it.user, it.project) for it in records)


def check_reservation(state: State, queue: Queue, owner: Caller, project: str | None, name: str) -> None:
    reservation = reservations.find(state, name)
    if not reservation.admits(owner.user, owner.groups, project, name):
        raise Refusal("forbidden", f"reservation {name} is {reservation.purpose()}, and so not for this job")
    if not any(_is_in(state, host, queue) for host in reservations.hosts_of(state, reservation)):
        raise invalid(f"queue {queue.name} has none of the hosts of reservation {name}")


def with_defaults(queue: Queue, needs: Needs) -> Needs:
    default = queue.config.default
    mem = needs.mem if needs.mem_for(1) else default.mem
    # Whoever chooses among GPUs wants one.
    gpus = needs.gpus or int(bool(needs.gpu_model or needs.gpu_mem) and not needs.task_gpus)
    return replace(
        needs, gpus=gpus, mem=mem or None, time=needs.time or default.time or queue.config.max.time
    )


def check_needs(
    state: State,
    queue: Queue,
    owner: Caller,
    project: str | None,
    needs: Needs,
    admitted: tuple[str, ...] = (),
) -> tuple[str, ...]:
    """Returns the parallel environments that the job may use.

    `admitted` has those that it may use already, for where the owner's groups are not known.
    """
    check_one_memory(needs.mem, needs.mem_per_slot, needs.mem_per_host)
    if needs.mem_for(needs.slots) > MAX_BYTES:
        raise invalid("mem_per_slot times the slots is more memory than can be counted")
    if needs.max_slots is not None and needs.max_slots < needs.slots:
        raise invalid(f"the slot range {needs.slots}-{needs.max_slots} ends before it begins")
    if needs.exclusive and not queue.config.exclusive:
        raise Refusal(
            "forbidden",
            f"queue {queue.name} allows no exclusive jobs: queues.{queue.name}.exclusive is false",
        )
    if needs.where:
        compile_expression(needs.where, state.compiled.book.kinds)
    if needs.mode:
        modes.find_mode(state, needs.mode)
    for name, _ in needs.use:
        known = [*state.compiled.config.resources, *state.compiled.host_resources]
        if name not in known:
            raise Refusal("not_found", f"there is no resource {quoted(name)}{nearest(name, known)}")
    limits = state.compiled.limits.on(queue.name, owner.user, owner.groups, project)
    if needs.pe:
        return _usable_pes(state, queue, owner, limits, needs, admitted)
    if refusal := _out_of_bounds(queue, limits, needs, "pe_slots"):
        raise refusal
    return ()


def check_one_memory(*given: int | None) -> None:
    if sum(map(bool, given)) > 1:
        raise invalid("give mem (the whole job's), mem_per_slot or mem_per_host, and only one")


def check_ending(queue: Queue, needs: Needs, launch: Launch) -> None:
    most = max(queue.config.max_grace, queue.config.kill_grace)
    if launch.grace and launch.grace > most:
        setting, asked = format_value(most, "seconds"), format_value(launch.grace, "seconds")
        raise Refusal(
            "over_limit", f"queues.{queue.name}.max_grace is {setting}, and the job asks for {asked}"
        )
    before = parse_warning(launch.warn)[1] if launch.warn else 0.0
    if needs.time and before >= needs.time:
        limit = format_value(needs.time, "seconds")
        raise invalid(
            f"the warning {launch.warn} would come before the job has started: its time limit is {limit}"
        )


def checked_order(state: State, order: Sequence[str]) -> tuple[str, ...]:
    known = [*state.compiled.book.indices, FREE_SLOTS]
    for key in order:
        if (name := key.removeprefix("-")) not in known:
            message = f"there is no index {quoted(name)} to order hosts by{nearest(name, known)}"
            raise Refusal("not_found", message)
    return tuple(order)


def _out_of_bounds(queue: Queue, limits: list[Limit], needs: Needs, rule: Rule) -> Refusal | None:
    """The bounds count the whole job, at the smallest that its allocation rule can make it."""
    most = queue.config.max.mem
    if most is not None and needs.mem_limit and needs.mem_limit > most:
        setting = f"queues.{queue.name}.max.mem is {format_value(most, 'bytes')}"
        limit = format_value(needs.mem_limit, "bytes")
        return Refusal("over_limit", f"{setting}, and the job asks for a memory limit of {limit}")
    slots, hosts = smallest_shape(needs, rule)
    asked = Amounts(slots, needs.mem_for(slots, hosts), needs.time, needs.gpus_for(slots, hosts))
    bounds = [
        (name, limit, f"queues.{queue.name}.{bound}.{name}", bound == "min")
        for bound in ("min", "max")
        if (amounts := getattr(queue.config, bound)) != _UNBOUNDED
        for name, limit in asdict(amounts).items()
        if limit is not None
    ]
    bounds += [
        (it.pool[0], it.most, it.setting, False) for it in limits if it.pool[0] in Amounts.__struct_fields__
    ]
    for name, limit, key, is_least in bounds:
        amount, unit = getattr(asked, name), UNITS.get(name, "number")
        setting = f"{key} is {format_value(limit, unit)}"
        if amount is None and not is_least:
            return Refusal("over_limit", f"{setting}, so the job needs a time limit")
        if amount is not None and (amount < limit if is_least else amount > limit):
            spread = (
                f": {needs.gpus} on each of {hosts} hosts"
                if name == "gpus" and needs.gpus and hosts > 1
                else ""
            )
            return Refusal(
                "over_limit", f"{setting}, and the job asks for {format_value(amount, unit)}{spread}"
            )
    return None


def _usable_pes(
    state: State, queue: Queue, owner: Caller, limits: list[Limit], needs: Needs, admitted: tuple[str, ...]
) -> tuple[str, ...]:
    pes, pattern = state.compiled.config.pes, needs.pe or ""
    most = needs.max_slots or needs.slots
    usable: list[str] = []
    refusals = []
    for name, pe in pes.items():
        each = rule_of(needs, pe)
        if not fnmatchcase(name, pattern):
            continue
        if queue.config.pes is not None and name not in queue.config.pes:
            refusals.append(invalid(f"queue {queue.name} does not offer the parallel environment {name}"))
        elif name not in admitted and not access.admits(owner, pe.users, pe.deny_users):
            refusals.append(
                Refusal("forbidden", f"{owner.user} may not use {name}: see pes.{name}.users and deny_users")
            )
        elif needs.slots > pe.slots:
            refusals.append(
                Refusal("over_limit", f"pes.{name}.slots is {pe.slots}, and the job asks for {needs.slots}")
            )
        elif isinstance(each, int) and most // each * each < needs.slots:
            who = "the job" if needs.slots_per_host else name
            refusals.append(
                invalid(f"{who} takes {each} slots on each host, so ask for a multiple of {each}")
            )
        elif refusal := _out_of_bounds(queue, limits, needs, each):
            refusals.append(refusal)
        else:
            usable.append(name)
    if usable:
        return tuple(usable)
    unknown = Refusal(
        "not_found", f"there is no parallel environment {quoted(pattern)}{nearest(pattern, pes)}"
    )
    raise refusals[0] if refusals else unknown


def pick_hosts(
    state: State, queue: Queue, user: str, entries: Sequence[str | HostLimit]
) -> tuple[HostPick, ...]:
    mentions: Counter[Host] = Counter()
    limits: dict[Host, list[HostLimit]] = {}
    terms = [
        term for entry in entries if isinstance(entry, str) and "!" in entry for term in split_hosts(entry)
    ]
    unwanted = [term for term in terms if term.startswith("!")]
    # A `!` holds for the whole list, and not only for its own entry.
    rest = state.compiled.selector(",".join(unwanted)) if unwanted else None
    if rest:
        state.hosts.check_left_out(rest)
        entries = [
            term
            for entry in entries
            for term in (split_hosts(entry) if isinstance(entry, str) else [entry])
            if not (isinstance(term, str) and term.startswith("!"))
        ] or ["*"]
    for entry in entries:
        if isinstance(entry, HostLimit):
            host = state.hosts.find(entry.name)
            limits.setdefault(host, []).append(entry)
            hosts, spelt_out = [host], True
        else:
            selector = state.compiled.selector(entry)
            hosts, spelt_out = state.hosts.select(selector), not selector.globs and "@" not in entry
        hosts = [host for host in hosts if not rest or rest.matches(host.aliases)]
        usable = [host for host in hosts if not _closed_to(state, host, queue, user)]
        if len(usable) < len(hosts) and (spelt_out or not usable):
            raise next(refusal for host in hosts if (refusal := _closed_to(state, host, queue, user)))
        for host in usable:
            mentions[host] = mentions[host] + 1 if spelt_out else mentions[host] or 1
        if mentions.total() > 10 * MAX_HOSTS:
            raise Refusal("over_limit", f"the host list names more than {10 * MAX_HOSTS} slots")
    if not mentions:
        raise invalid("the list of hosts leaves out every host that it names")
    counted = any(count > 1 for count in mentions.values())
    picks = []
    for host, count in mentions.items():
        given = limits.get(host, [])
        stated = [slots for limit in given if (slots := limit.slots or limit.max_slots)]
        slots = sum(stated) + count - len(stated) if stated or counted else None
        picks.append(HostPick(host.name, slots, sum(limit.max_slots or 0 for limit in given) or None))
    return tuple(picks)


def _is_in(state: State, host: Host, queue: Queue) -> bool:
    """Also where a reload has yet to reach the host."""
    if host in state.todo.to_refit:
        return queue.name in state.compiled.profile(host.aliases).queues
    return host in queue.hosts


def _closed_to(state: State, host: Host, queue: Queue, user: str) -> Refusal | None:
    if host.reach == "unavail":
        return Refusal("host_unavailable", f"{host.name} is unavail")
    if not _is_in(state, host, queue):
        return invalid(f"{host.name} is not one of the hosts of queue {queue.name}")
    if host.machine.only_user not in (None, user):
        return invalid(
            f"the agent on {host.name} is not root and runs only the jobs of {host.machine.only_user}"
        )
    return None
