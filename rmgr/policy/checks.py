"""The rules of a configuration that need more than one key. `checkwarnings` has what is merely doubtful."""

from __future__ import annotations

import re
import zoneinfo
from collections.abc import Collection, Iterable, Mapping

from rmgr.model.config import (
    Amounts,
    ClusterConfig,
    Config,
    HostConfig,
    IndexConfig,
    ModeConfig,
    PeConfig,
    QueueConfig,
    index_table,
    kind_of,
    vocabulary,
)
from rmgr.model.configfile import parse_cpus
from rmgr.model.confignames import check_expression_name, check_name, check_user
from rmgr.model.configvalues import KeyPath, at, show_path, wrong
from rmgr.model.errors import nearest, quoted
from rmgr.model.hostnames import Selector, check_host_name
from rmgr.model.indices import BUILT_IN_FACTS, BUILT_IN_INDICES, Index, Kind
from rmgr.model.pecommands import expand_pe_command
from rmgr.model.units import format_duration, format_value
from rmgr.policy.checknotices import check_notices
from rmgr.policy.checkwarnings import find_warnings
from rmgr.policy.expression import compile_expression
from rmgr.policy.windows import parse_window

_AMOUNT_UNITS = {"slots": "number", "mem": "bytes", "time": "seconds", "gpus": "number"}
_CLUSTER_INTERVALS = {
    "exchange_interval": (0.01, 60.0),
    "control_interval": (0.0, 86400.0),
    "fair_share_half_life": (1.0, 3650 * 86400.0),
}


def check_config(config: Config) -> list[str]:
    """Refuses the first contradiction, or returns the warnings."""
    _check_cluster(config.cluster)
    _check_known(("cluster", "default_queue"), [config.cluster.default_queue], config.queues, "queue")
    for section in ("groups", "queues", "pes", "resources", "modes", "projects"):
        _check_names(section, getattr(config, section))
    _check_vocabulary(config)
    for group in config.groups:
        _check_hosts(("groups", group), f"@{group}", config)
    indices, kinds = index_table(config.indices), vocabulary(config)
    for name, index in config.indices.items():
        _check_index(name, index, config)
    for table in config.hosts:
        _check_hosts(("hosts", table.selector), table.selector, config)
        _check_host(("hosts", table.selector), table.settings, config, indices)
    for name, queue in config.queues.items():
        _check_queue_admission(("queues", name), queue, config)
        _check_queue_control(("queues", name), queue, config.cluster, indices, kinds)
    for name, pe in config.pes.items():
        _check_pe(("pes", name), pe)
    for name, mode in config.modes.items():
        _check_mode(("modes", name), mode, config)
    for who in config.limits.keys() - {"*"}:
        _check_users(("limits", who), [who])
    for name, project in config.projects.items():
        _check_users(("projects", name, "members"), project.members)
    check_notices(config)
    return find_warnings(config)


def _check_cluster(cluster: ClusterConfig) -> None:
    if not cluster.name.strip() or not cluster.name.isprintable() or len(cluster.name.encode()) > 64:
        raise wrong(("cluster", "name"), "must be 1 to 64 bytes of printable text")
    for key, (least, most) in _CLUSTER_INTERVALS.items():
        if not least <= getattr(cluster, key) <= most:
            raise wrong(("cluster", key), f"must be from {format_duration(least)} to {format_duration(most)}")
    if cluster.advertise is not None:
        with at("cluster", "advertise"):
            check_host_name(cluster.advertise)
    # The value is not shown: it may hold a password.
    if cluster.store != "sqlite" and not re.fullmatch(r"postgres(ql)?://\S*", cluster.store):
        raise wrong(("cluster", "store"), 'must be "sqlite" or a postgresql:// URL with no spaces')
    if cluster.timezone is not None:
        try:
            zoneinfo.ZoneInfo(cluster.timezone)
        except (KeyError, ValueError, OSError):
            hint = nearest(cluster.timezone, zoneinfo.available_timezones()) or '; write it like "Asia/Tokyo"'
            raise wrong(("cluster", "timezone"), f"no time zone {quoted(cluster.timezone)}{hint}") from None
    _check_users(("cluster", "admins"), cluster.admins)
    _check_users(("cluster", "shares"), cluster.shares)
    for user in cluster.shares:
        if user.startswith("%"):
            raise wrong(("cluster", "shares", user), "shares are given to users, not to groups")


def _check_name(path: KeyPath, name: str) -> None:
    with at(*path):
        check_name(name)


def _check_names(section: str, names: Iterable[str]) -> None:
    by_folded: dict[str, str] = {}
    for name in names:
        _check_name((section, name), name)
        if (other := by_folded.setdefault(name.lower(), name)) != name:
            raise wrong((section, name), f"differs from {other!r} only in letter case")


def _check_known(path: KeyPath, names: Iterable[str], known: Collection[str], what: str) -> None:
    for name in names:
        if name not in known:
            raise wrong(path, f"there is no {what} {quoted(name)}{nearest(name, known)}")


def _check_users(path: KeyPath, users: Iterable[str] | None) -> None:
    with at(*path):
        for user in users or ():
            check_user(user)


def _check_hosts(path: KeyPath, text: str | None, config: Config) -> None:
    if text is not None:
        with at(*path):
            Selector(text, config.groups)


def _check_vocabulary(config: Config) -> None:
    """Each name in an expression must stand for one thing."""
    meanings = dict.fromkeys(BUILT_IN_INDICES, "an index") | dict.fromkeys(BUILT_IN_FACTS, "a built-in fact")
    spellings = {name: name for name in meanings}

    def define(path: KeyPath, name: str, meaning: str) -> None:
        with at(*path):
            check_expression_name(name)
        if (other := spellings.setdefault(name.lower(), name)) != name:
            raise wrong(path, f"{name!r} differs from {other!r} only in letter case")
        if (earlier := meanings.setdefault(name, meaning)) != meaning:
            raise wrong(path, f"{name!r} is already {earlier}, so it cannot be {meaning}")

    for name in config.indices:
        define(("indices", name), name, "an index")
    for table in config.hosts:
        for label in table.settings.labels:
            define(("hosts", table.selector, "labels"), label, "a label")
        for name, fact in table.settings.facts.items():
            define(("hosts", table.selector, "facts", name), name, f"a {kind_of(fact)} fact")


def _check_index(name: str, index: IndexConfig, config: Config) -> None:
    path = ("indices", name)
    _check_commands(path, index, "command")
    _check_hosts((*path, "hosts"), index.hosts, config)
    _check_intervals(path, index, "every", "ttl")
    if index.every is not None and index.ttl is not None and index.ttl < index.every:
        raise wrong((*path, "ttl"), "is shorter than `every`, so the value would expire between runs")
    if index.command is not None:
        return
    if name not in BUILT_IN_INDICES and all(other.command is None for other in config.indices.values()):
        raise wrong((*path, "command"), "is required, since no other index has a probe that could print it")
    if index.every is not None:
        raise wrong((*path, "every"), "needs a `command` to run")


def _check_host(path: KeyPath, host: HostConfig, config: Config, indices: Mapping[str, Index]) -> None:
    _check_users((*path, "owners"), host.owners)
    _check_thresholds(path, host, indices)
    _check_windows(path, host)
    if host.ideal_load is not None and host.max_load is not None and host.ideal_load > host.max_load:
        raise wrong((*path, "ideal_load"), f"{host.ideal_load:g} is above max_load, {host.max_load:g}")
    for name in host.resources:
        _check_name((*path, "resources", name), name)
        if name in config.resources:
            cause = (
                f"{show_path(('resources', name))} counts it for the cluster, so hosts cannot have their own"
            )
            raise wrong((*path, "resources", name), cause)


def _check_thresholds(path: KeyPath, owner: HostConfig | QueueConfig, indices: Mapping[str, Index]) -> None:
    for side, thresholds in (("sched", owner.sched), ("stop", owner.stop)):
        _check_known((*path, side), thresholds, indices, "index")
        for name, value in thresholds.items():
            if indices[name].unit == "share" and not 0 <= value <= 1:
                hint = f"; for {value:g}% write {value / 100:g}" if 1 < value <= 100 else ""
                raise wrong((*path, side, name), f"is a share, from 0 to 1, not {value:g}{hint}")
    for name, stop in owner.stop.items():
        index, sched = indices[name], owner.sched.get(name)
        if sched is not None and (stop <= sched if index.worse == "higher" else stop >= sched):
            raise wrong(
                (*path, "stop", name),
                f"{format_value(stop, index.unit)} must be {index.worse} than the sched threshold, "
                f"{format_value(sched, index.unit)}, since {index.worse} is worse",
            )


def _check_windows(path: KeyPath, owner: HostConfig | QueueConfig) -> None:
    for key in ("run_window", "dispatch_window"):
        if (window := getattr(owner, key)) is not None:
            with at(*path, key):
                parse_window(window)


def _check_commands(path: KeyPath, owner: object, *keys: str) -> None:
    for key in keys:
        if (command := getattr(owner, key)) is not None and not command.strip():
            raise wrong((*path, key), "is empty; give a command")


def _check_intervals(path: KeyPath, owner: object, *keys: str) -> None:
    for key in keys:
        if (seconds := getattr(owner, key)) is not None and seconds < 0.01:
            raise wrong((*path, key), "must be at least 10ms")


def _check_queue_admission(path: KeyPath, queue: QueueConfig, config: Config) -> None:
    _check_hosts((*path, "hosts"), queue.hosts, config)
    _check_users((*path, "users"), queue.users)
    _check_users((*path, "deny_users"), queue.deny_users)
    _check_known((*path, "pes"), queue.pes or (), config.pes, "parallel environment")
    _check_known((*path, "preempts"), queue.preempts, config.queues, "queue")
    for name in queue.preempts:
        if (priority := config.queues[name].priority) >= queue.priority:
            cause = f"{name!r} has priority {priority}, which is not lower than this queue's {queue.priority}"
            raise wrong((*path, "preempts"), cause)
    if queue.cpus is not None:
        with at(*path, "cpus"):
            parse_cpus(queue.cpus)
    for amount in Amounts.__struct_fields__:
        _check_amount(path, queue, amount)


def _check_amount(path: KeyPath, queue: QueueConfig, amount: str) -> None:
    unit = _AMOUNT_UNITS[amount]
    lower_key, lower = "", 0.0
    for key in ("min", "default", "max", "total"):
        if (value := getattr(getattr(queue, key), amount)) is None:
            continue
        if value == 0 and key != "min" and amount != "gpus":
            raise wrong((*path, key, amount), "must be more than 0; leave it out for no limit")
        if value < lower:
            cause = f"{format_value(lower, unit)} is above {key}.{amount}, {format_value(value, unit)}"
            raise wrong((*path, lower_key, amount), cause)
        lower_key, lower = key, value


def _check_queue_control(
    path: KeyPath,
    queue: QueueConfig,
    cluster: ClusterConfig,
    indices: Mapping[str, Index],
    kinds: dict[str, Kind],
) -> None:
    _check_thresholds(path, queue, indices)
    _check_windows(path, queue)
    _check_commands(path, queue, "pre_command", "post_command", "suspend_command", "resume_command")
    _check_intervals(path, queue, "command_timeout")
    for key in ("stop_when", "resume_when"):
        if (text := getattr(queue, key)) is not None:
            with at(*path, key):
                compile_expression(text, kinds)
    least = 3 * (cluster.inactivity_limit + cluster.retry_limit) * cluster.exchange_interval
    if queue.orphan_after is not None and queue.orphan_after < round(least, 6):
        raise wrong(
            (*path, "orphan_after"),
            f"must be at least {least:g}s, three times the rounds that it takes to find a host unavail",
        )


def _check_pe(path: KeyPath, pe: PeConfig) -> None:
    _check_users((*path, "users"), pe.users)
    _check_users((*path, "deny_users"), pe.deny_users)
    for key in ("start_command", "stop_command"):
        with at(*path, key):
            expand_pe_command(getattr(pe, key) or "none", {})
    if isinstance(pe.allocation_rule, int) and 0 < pe.slots < pe.allocation_rule:
        cause = f"{pe.allocation_rule} slots on each host is more than the environment's {pe.slots}"
        raise wrong((*path, "allocation_rule"), cause)
    if pe.order_hosts is not None and not re.fullmatch(r"\w+(\.\w+)*:\w+", pe.order_hosts):
        raise wrong((*path, "order_hosts"), f'must be "module:function", not {quoted(pe.order_hosts)}')


def _check_mode(path: KeyPath, mode: ModeConfig, config: Config) -> None:
    _check_commands(path, mode, "enter", "leave", "revoke")
    _check_intervals(path, mode, "timeout")
    _check_hosts((*path, "hosts"), mode.hosts, config)
