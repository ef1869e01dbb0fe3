"""Turns the configuration's TOML into a `Config`. What needs several keys is in `rmgr.policy.checks`."""

from __future__ import annotations

import re
import tomllib
from typing import Any

from msgspec import structs

from rmgr.model.config import (
    DEFAULT_PES,
    Amounts,
    ClusterConfig,
    Config,
    FilesConfig,
    HostConfig,
    Hosts,
    HostTable,
    IndexConfig,
    LimitsConfig,
    MailConfig,
    NotifyConfig,
    PeConfig,
    QueueConfig,
    index_table,
)
from rmgr.model.configvalues import Reader, as_table, schema_of, toml_key, wrong
from rmgr.model.errors import Refusal, invalid, nearest, quoted
from rmgr.model.indices import BUILT_IN_INDICES
from rmgr.model.limits import MAX_CONFIG_BYTES
from rmgr.model.redaction import hide_urls

MAX_CPU = 65535


def parse_config(text: str) -> Config:
    document = _load_toml(text)
    sections = schema_of(Config)
    for key in document:
        if key not in sections:
            misplaced = "; it belongs under [cluster]" if key in schema_of(ClusterConfig) else ""
            hint = misplaced or nearest(key, sections) or f"; the tables are {', '.join(sections)}"
            raise wrong((key,), f"unknown key{hint}")
    tables = {name: as_table(document.get(name, {}), (name,)) for name in sections if name != "notify"}
    # Thresholds are read in their index's unit, so the indices come first.
    indices = {name: _read_index(name, table) for name, table in tables["indices"].items()}
    reader = Reader(index_table(indices))
    cluster = reader.struct(ClusterConfig, tables["cluster"], ("cluster",))
    queues = reader.value(sections["queues"], tables["queues"], ("queues",))
    if not queues:
        queues = {cluster.default_queue: QueueConfig()}
    elif "default_queue" not in tables["cluster"] and cluster.default_queue not in queues:
        cluster = structs.replace(cluster, default_queue=next(iter(queues)))
    return Config(
        cluster=cluster,
        files=reader.struct(FilesConfig, tables["files"], ("files",)),
        groups=reader.value(dict[str, Hosts], tables["groups"], ("groups",)),
        hosts=tuple(_read_host(reader, selector, table) for selector, table in tables["hosts"].items()),
        indices=indices,
        queues=queues,
        pes=DEFAULT_PES | {name: _read_pe(reader, name, table) for name, table in tables["pes"].items()},
        resources=reader.value(sections["resources"], tables["resources"], ("resources",)),
        modes=reader.value(sections["modes"], tables["modes"], ("modes",)),
        limits={who: _read_limits(reader, who, table) for who, table in tables["limits"].items()},
        projects=reader.value(sections["projects"], tables["projects"], ("projects",)),
        mail=_read_mail(reader, tables["mail"]) if "mail" in document else None,
        notify=_read_notify(reader, document.get("notify", [])),
    )


def sets_only_store(text: str) -> bool:
    """Whether a file only says where the store is, and so adopts the configuration kept there."""
    try:
        document = _load_toml(text)
    except Refusal:
        return False
    cluster = document.pop("cluster", None)
    return not document and isinstance(cluster, dict) and list(cluster) == ["store"]


def redact(text: str) -> str:
    """The text without the passwords of its PostgreSQL URLs."""

    def hide(match: re.Match[str]) -> str:
        url = re.sub(r"(?i)([?&](?:ssl)?password=)[^&]*?(?=&|'?$)", r"\1***", match[0])
        return re.sub(r"^([^/]*//[^:/]*):.*@", r"\1:***@", url)

    return re.sub(r'(?i)postgres(?:ql)?://(?:\\"|[^\s"])+', hide, text)


def parse_cpus(text: str) -> tuple[int, ...]:
    """`0-7,12` as CPU numbers in rising order."""
    spans = set()
    for piece in text.split(","):
        match = re.fullmatch(r"\s*([0-9]{1,9})\s*(?:-\s*([0-9]{1,9})\s*)?", piece)
        if not match or int(match[2] or match[1]) < int(match[1]):
            raise invalid(f"{quoted(text)} is not a list of CPUs; write it like 0-7,12")
        spans.add((int(match[1]), int(match[2] or match[1])))
    cpus: list[int] = []
    for first, last in sorted(spans):
        if last > MAX_CPU:
            raise invalid(f"CPU {last} is past the highest number, {MAX_CPU}")
        cpus += range(max(first, cpus[-1] + 1) if cpus else first, last + 1)
    return tuple(cpus)


def _load_toml(text: str) -> dict[str, Any]:
    if len(text) > MAX_CONFIG_BYTES:
        raise Refusal("invalid_config", f"the configuration is larger than {MAX_CONFIG_BYTES >> 20} MiB")
    text = text.removeprefix("\ufeff")
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise Refusal("invalid_config", _explain_syntax(str(error), text)) from None
    except (RecursionError, ValueError):
        raise Refusal("invalid_config", "a value is nested too deeply or has too many digits") from None


def _explain_syntax(error: str, text: str) -> str:
    lines = text.rstrip("\n").split("\n")
    place = re.search(r" \(at (?:line (\d+), column \d+|end of document)\)$", error)
    number = min(int(place[1]), len(lines)) if place and place[1] else len(lines)
    cause = error[: place.start()] if place else error
    line = redact(lines[number - 1].strip())
    if not re.search("(?i)postgres(ql)?://", line):
        line = hide_urls(line)
    hint = ""
    if header := re.match(r"\[hosts\.([^\"'#]{1,200})\]", line):
        hint = "" if "twice" in cause else f"; quote the hosts: [hosts.{toml_key(header[1])}]"
    elif header := re.match(r"\[limits\.([^\"'#]{1,200})\]", line):
        hint = "" if "twice" in cause else f"; quote the name: [limits.{toml_key(header[1])}]"
    elif re.match(r"(?i)begin\s|(create|set)\s+(queue|server)\s|(pe_name|qname)\s+\w", line):
        hint = "; `rmgr config import` converts the files of LSF, Grid Engine and PBS"
    elif "\xa0" in lines[number - 1]:
        hint = "; the line holds a no-break space, which must be a plain one"
    elif re.search("[\u2018\u2019\u201c\u201d]", line):
        hint = "; use straight quotes"
    elif re.search(r"=\s*(?!true\b|false\b)(True|TRUE|False|FALSE)\b", line):
        hint = "; write true and false in lower case"
    elif re.search(r"=\s*(?!true\b|false\b)[0-9.]*[A-Za-z@/:]", re.sub(r"\"[^\"]*\"|'[^']*'", '""', line)):
        hint = '; text, sizes and durations go in quotes, like "90s"'
    return f"line {number} is not valid TOML: {cause[:1].lower()}{cause[1:200]}, in {quoted(line)}{hint}"


def _read_index(name: str, table: object) -> IndexConfig:
    built_in = BUILT_IN_INDICES.get(name)
    base = {key: getattr(built_in, key) for key in ("unit", "worse", "driven_by_jobs")} if built_in else {}
    return Reader({}).struct(IndexConfig, table, ("indices", name), base)


def _read_host(reader: Reader, selector: str, value: object) -> HostTable:
    path = ("hosts", selector)
    schema = schema_of(HostConfig)
    if selector in schema and not isinstance(value, dict):
        raise wrong(path, 'belongs in a table that names its hosts, such as [hosts."*"]')
    table = as_table(value, path)
    for key, item in table.items():
        if key not in schema and isinstance(item, dict) and (name := _dotted_name(selector, key, item)):
            raise wrong((*path, key), f"unknown key; quote a name with dots: [hosts.{toml_key(name)}]")
    return HostTable(selector, reader.struct(HostConfig, table, path), tuple(table))


def _dotted_name(name: str, key: str, table: dict[str, Any]) -> str | None:
    """The host meant by an unquoted `[hosts.a.example]`, which TOML reads as tables within tables."""
    if not table or any(inner in schema_of(HostConfig) for inner in table):
        return f"{name}.{key}"
    inner, item = next(iter(table.items()))
    return _dotted_name(f"{name}.{key}", inner, item) if isinstance(item, dict) and len(name) < 200 else None


def _read_limits(reader: Reader, who: str, value: object) -> LimitsConfig:
    path = ("limits", who)
    if who in schema_of(LimitsConfig):
        raise wrong(path, 'belongs in a table that names its users, such as [limits."*"]')
    for key, item in as_table(value, path).items():
        if key in schema_of(Amounts):
            raise wrong((*path, key), f"unknown key; write it as total = {{ {key} = ... }}")
        if (
            key not in schema_of(LimitsConfig)
            and isinstance(item, dict)
            and item.keys() & schema_of(LimitsConfig)
        ):
            raise wrong(
                (*path, key), f"unknown key; quote a name with dots: [limits.{toml_key(f'{who}.{key}')}]"
            )
    return reader.struct(LimitsConfig, value, path)


def _read_mail(reader: Reader, table: object) -> MailConfig:
    mail = reader.struct(MailConfig, table, ("mail",))
    domain = mail.domain
    if domain is None and "@" in (mail.sender or ""):
        domain = (mail.sender or "").rpartition("@")[2].rstrip("> ")
    return structs.replace(mail, domain=domain, sender=mail.sender or f"rmgr@{domain}")


def _read_notify(reader: Reader, tables: object) -> tuple[NotifyConfig, ...]:
    if not isinstance(tables, list):
        raise wrong(("notify",), "there may be several; write [[notify]] with double brackets")
    return tuple(
        reader.struct(NotifyConfig, table, ("notify", str(number))) for number, table in enumerate(tables, 1)
    )


def _read_pe(reader: Reader, name: str, table: object) -> PeConfig:
    pe = reader.struct(PeConfig, table, ("pes", name), structs.asdict(DEFAULT_PES.get(name, PeConfig())))
    for key in ("start_command", "stop_command"):
        if (getattr(pe, key) or "").strip().lower() in ("", "none"):
            pe = structs.replace(pe, **{key: None})
    return pe
