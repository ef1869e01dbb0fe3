"""The files given to an importer: what kind each is, and its lines without comments or continuations."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from rmgr.model.errors import Refusal, invalid
from rmgr.model.limits import MAX_CONFIG_BYTES
from rmgr.model.textfile import read_text

MAX_LINE_CHARS = 2**18
SYSTEM_NAMES = {"lsf": "LSF", "sge": "Grid Engine", "pbs": "PBS", "slurm": "Slurm"}

_EXPECTED = {
    "lsf": "lsb.queues, lsb.hosts, lsf.cluster.NAME or lsf.shared, with Begin and End lines",
    "sge": "the output of qconf -sp, -sq, -shgrp or -su",
    "pbs": "the output of qmgr -c 'print server', or a nodes file with np= in it or `nodes` in its name",
    "slurm": "slurm.conf, the files that it includes, or gres.conf",
}
# Kind -> (system, description, a line that gives it away). The first that matches holds.
_KINDS = {
    "script": (None, "a job script", r"#!/|#(BSUB|PBS|\$|SBATCH|RMGR) +-"),
    "lsf": ("lsf", "an LSF configuration file", r"begin +[a-z]+ *(#.*)?$"),
    "sge": (
        "sge",
        "Grid Engine's qconf output",
        r"(pe_name|qname|group_name|allocation_rule|entries) +[^ =]",
    ),
    "qmgr": ("pbs", "PBS's qmgr output", r"(qmgr: *)?(create|set|c|s) +(queue|server|node|q|s|n) +\S"),
    "slurm": (
        "slurm",
        "a Slurm configuration file",
        r"(clustername|slurmctldhost|controlmachine|nodename|nodeset|partitionname|autodetect) ?="
        r"|(selecttype|schedulertype|prioritytype|preempttype|accountingstorage\w+|downnodes) ?="
        r"|name ?=[^#]* (file|count|type) ?=",
    ),
    "toml": (None, "a TOML file", r"\[(cluster|groups|(hosts|queues|pes|indices)\..*)\]"),
    "hostfile": (None, "an MPI host file", r"[^#\s]+ +(max[_-])?slots *= *[0-9]"),
    "nodes": ("pbs", "a PBS nodes file", r"[^#\s]+(:ts\b| ([^#]* )?(np|gpus) ?= ?[0-9])"),
}
_QUOTED_OR_COMMENT = re.compile(r"""("[^"]*"|(?<!\w)'[^']*')|\\(#)|(?<![${])#.*""")


class Line(NamedTuple):
    where: str
    text: str

    def refusal(self, cause: str) -> Refusal:
        return invalid(f"{self.where}: {cause}")


class Source(NamedTuple):
    kind: str
    lines: list[Line]


def read_source(path: str, system: str) -> Source:
    name = "standard input" if path == "-" else path
    # Several files may have been joined, each with its BOM.
    text = read_text(path, name, MAX_CONFIG_BYTES, errors="replace").replace("\ufeff", "")
    lines = list(_logical_lines(name, text))
    kind = _kind_of(text)
    # A nodes file may be bare words, which any text would pass for.
    if kind is None and lines and system == "pbs" and "nodes" in os.path.basename(path).lower():
        kind = "nodes"
    if kind is None and not lines and system == "lsf" and re.search(r"(?im)^#+[ \t]*begin\s", text):
        kind = "lsf"
    if kind is None:
        problem = f"is not a configuration file of {SYSTEM_NAMES[system]}" if lines else "holds no settings"
        raise invalid(f"{name} {problem}; give {_EXPECTED[system]}")
    owner, description, _ = _KINDS[kind]
    if owner != system:
        advice = f"use `rmgr config import {owner}`" if owner else f"give {_EXPECTED[system]}"
        raise invalid(f"{name} looks like {description}, not a file of {SYSTEM_NAMES[system]}; {advice}")
    return Source(kind, lines)


def _kind_of(text: str) -> str | None:
    # Comments stay, since a job script is known by them.
    joined = re.sub(r"(?m)^([^#\n]*)\\[ \t]*\n", r"\1 ", text)
    starts = "\n".join(" ".join(line[:1000].split()) for line in joined.split("\n"))
    signs = {kind: "(?im)^(?:" + sign.replace("[^#]", r"[^#\n]") + ")" for kind, (*_, sign) in _KINDS.items()}
    return next((kind for kind, sign in signs.items() if re.search(sign, starts)), None)


def _logical_lines(name: str, text: str) -> Iterator[Line]:
    pieces: list[str] = []
    first = size = 0
    for number, raw in enumerate([*text.split("\n"), ""], 1):
        if not pieces:
            first, size = number, 0
        if (size := size + len(raw)) > MAX_LINE_CHARS:
            raise invalid(f"{name}:{first}: the line is longer than {MAX_LINE_CHARS:,} characters")
        if raw.lstrip().startswith("#"):
            continue
        piece = _QUOTED_OR_COMMENT.sub(lambda match: match[1] or match[2] or "", raw).strip()
        if "\N{REPLACEMENT CHARACTER}" in piece:
            raise invalid(f"{name}:{number}: the line is not UTF-8; save the file as UTF-8")
        pieces.append(piece.removesuffix("\\").rstrip())
        if not piece.endswith("\\"):
            if joined := " ".join(filter(None, pieces)):
                yield Line(f"{name}:{first}", joined)
            pieces = []
