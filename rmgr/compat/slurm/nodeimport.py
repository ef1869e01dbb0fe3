"""Imports the nodes of slurm.conf, and gres.conf."""

from __future__ import annotations

import math
import re
from collections import Counter, defaultdict

from rmgr.compat import fields
from rmgr.compat.configdraft import ConfigDraft, Setting, Table, Unsupported
from rmgr.compat.slurm.conffile import Settings
from rmgr.compat.slurm.hostlists import expand
from rmgr.compat.slurm.spellings import label_of
from rmgr.model.confignames import check_name
from rmgr.model.errors import invalid, quoted
from rmgr.model.hostnames import fold_in_order

_TOPOLOGY = ("boards", "sockets", "socketsperboard", "corespersocket", "threadspercore")
_MOST_GPUS = 1024
_JOINS = "a host joins under the name that its agent is given"
_FINDS_GPUS = "rmgr finds a host's GPUs itself, and jobs choose among them with --gpu-model"
_WHY_NOT = {
    **dict.fromkeys(("nodeaddr", "nodehostname", "port", "bcastaddr"), _JOINS),
    **dict.fromkeys(("state", "reason"), "use `rmgr close`"),
    **dict.fromkeys(("corespeccount", "cpuspeclist"), "lower the host's slots"),
    "weight": "a job chooses among hosts with --order",
    "tmpdisk": "rmgr measures it",
}


def megabytes(text: str) -> int:
    return fields.whole(text, most=2**40) << 20


def _count(text: str) -> int:
    match = re.fullmatch("(?i)([0-9]{1,18})([kmgtp]?)", text)
    if not match:
        raise invalid(f"{quoted(text)} is not a count")
    return int(int(match[1]) * 1024 ** ("kmgtp".find(match[2].lower()) + 1 if match[2] else 0))


def _put_gres(host: Table, name: str, count: int) -> None:
    if name in ("mps", "shard"):
        raise Unsupported("a job gets whole GPUs, or MIG instances")
    if count > (most := _MOST_GPUS if name == "gpu" else 2**31):
        raise Unsupported(f"rmgr takes 0 to {most}")
    if name == "gpu":
        host.values["gpus"] = count
    else:
        host.put("resources", fields.allowed(check_name, name), count)


class Nodes:
    def __init__(self, draft: ConfigDraft) -> None:
        self._draft = draft
        # For each generic resource, the nodes whose line in slurm.conf counts it.
        self._counted: defaultdict[str, set[str]] = defaultdict(set)
        self._with_feature: defaultdict[str, list[str]] = defaultdict(list)
        self._of_gres_conf: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self._any = False

    def with_feature(self, feature: str) -> list[str]:
        return self._with_feature[feature.lower()]

    def define(self, settings: Settings) -> None:
        name, self._any = settings.pop("nodename"), True
        with self._draft.top.carrying(name):
            nodes = expand(name.value.lower())
            host = self._draft.table("hosts", term := fields.host_term(name.value))
            self._slots(host, settings)
            self._memory(host, settings)
            for key, setting in settings.items():
                with host.carrying(setting):
                    if key in ("feature", "features"):
                        self._features(host, term, setting)
                    elif key == "gres":
                        self._gres(host, nodes, setting)
                    elif (key, setting.value.upper()) not in (("state", "UNKNOWN"), ("state", "IDLE")):
                        raise Unsupported(_WHY_NOT.get(key, ""))

    def _slots(self, host: Table, settings: Settings) -> None:
        counts = {}
        for key in (*_TOPOLOGY, "procs", "cpus"):
            if setting := settings.pop(key, None):
                with host.carrying(setting):
                    counts[key] = fields.whole(setting.value, least=1, most=2**16)
        if "sockets" in counts:
            # That is of all the boards.
            counts |= {"boards": 1, "socketsperboard": 1}
        if counts:
            host.values["slots"] = (
                counts.get("cpus") or counts.get("procs") or min(math.prod(counts.values()), 2**31)
            )

    def _memory(self, host: Table, settings: Settings) -> None:
        if real := settings.pop("realmemory", None):
            with host.carrying(real):
                host.values["mem"] = megabytes(real.value)
            if "mem" in host.values and (kept := settings.pop("memspeclimit", None)):
                with host.carrying(kept):
                    host.values["mem"] = max(0, host.values["mem"] - megabytes(kept.value))
                    host.note(f"mem is {real} less {kept}")

    def _features(self, host: Table, term: str, setting: Setting) -> None:
        for word in fields.words(setting.value):
            self._with_feature[word.lower()].append(term)
            with host.carrying(setting._replace(value=word)):
                host.add("labels", fields.site_name(label_of(word)))

    def _gres(self, host: Table, nodes: list[str], setting: Setting) -> None:
        counts = Counter[str]()
        for word in fields.words(re.sub(r"\([^)]*\)", "", setting.value.lower())):
            name, *rest = word.split(":")
            count = _count(rest.pop()) if rest and re.fullmatch("[0-9]+[kmgtp]?", rest[-1]) else 1
            self._counted[name].update(nodes)
            with host.carrying(setting._replace(value=word)):
                if "no_consume" in rest:
                    raise Unsupported("rmgr's resources are used up by jobs; make it a label or a fact")
                counts[name] += count
                _put_gres(host, name, counts[name])
                if rest:
                    host.skip(
                        f"the type {rest[0]} of {name}",
                        _FINDS_GPUS if name == "gpu" else "resources have none",
                    )

    def add_gres_line(self, settings: Settings) -> None:
        """After every node has been defined."""
        top, where = self._draft.top, settings.pop("nodename", None)
        on = f" on {where.value}" if where else ""
        if name := settings.pop("name", None):
            count, paths = settings.pop("count", None), settings.get("file")
            with top.carrying(count or paths or name):
                amount = _count(count.value) if count else len(expand(paths.value)) if paths else 1
                # With no NodeName, the file is one host's own, and slurm.conf says which have the resource.
                nodes = expand(where.value.lower()) if where else [] if self._any else ["*"]
                if not where and self._any and not self._counted[name.value.lower()]:
                    top.skip(f"{name} in gres.conf", "no node's Gres has it")
                for node in nodes:
                    if node not in self._counted[name.value.lower()]:
                        self._of_gres_conf[node][name.value.lower()] += amount
        for setting in settings.values():
            is_gpu = name is None or name.value.lower() == "gpu"
            top.skip(f"{setting}{on}", _FINDS_GPUS if is_gpu else "rmgr only counts other resources")

    def finish(self) -> None:
        alike = defaultdict(list)
        for node, counts in self._of_gres_conf.items():
            alike[tuple(counts.items())].append(node)
        for amounts, nodes in alike.items():
            named = Setting("gres.conf", "NodeName", fold_in_order(nodes))
            with self._draft.top.carrying(named):
                host = self._draft.table("hosts", fields.host_term(named.value))
                for name, count in amounts:
                    with host.carrying(Setting("gres.conf", name, str(count))):
                        _put_gres(host, name, count)
