"""A job's or a step's size: its tasks, hosts, CPUs, GPUs and memory."""

from __future__ import annotations

import re

from rmgr.compat import values
from rmgr.compat.slurm.options import MEMORY, Options, bad_option
from rmgr.compat.slurm.spellings import read_memory
from rmgr.model.errors import invalid, quoted
from rmgr.model.limits import MAX_SCRIPT_BYTES

TYPE_CHECKING = False
if TYPE_CHECKING:
    from rmgr.frontend.draft import Draft


def ceiling(amount: int, parts: int) -> int:
    return -(-amount // parts)


def _host_range(text: str) -> tuple[int, int]:
    fewest, dash, most = text.partition("-")
    return values.whole(fewest), values.whole(most, values.whole(fewest)) if dash else values.whole(fewest)


def _in_file(path: str) -> str:
    from rmgr.model.textfile import read_text

    return ",".join(re.sub("#.*", "", read_text(path, quoted(path), MAX_SCRIPT_BYTES)).split())


def host_names(text: str) -> list[str]:
    """Of a list, or of the file that a path names."""
    if not (text := _in_file(text) if "/" in text else text).strip():
        return []
    from rmgr.model.hostnames import Selector

    selector = Selector(text, {})
    if selector.globs or selector.left_out:
        raise values.not_a("a list of hosts like n[01-04],gpu5", text)
    return list(selector.names)


def counted(text: str) -> list[tuple[str, str, int]]:
    """Each name in `gpu:a100:2,fpga`, with its type and its count."""
    found = []
    for item in filter(None, text.split(",")):
        match = re.fullmatch(r"(?:gres[:/])?([^:=]+)(?::([^:=]+))??(?:[:=]([0-9]+[kKmMgG]?))?", item.strip())
        if not match:
            raise values.not_a("NAME[:TYPE][:COUNT]", item)
        found.append((match[1], match[2] or "", values.size(match[3] or "1")))
    return found


class Shape:
    """What the options ask for. Each number is None where they are silent."""

    def __init__(self, options: Options) -> None:
        self.tasks = options.read("ntasks", values.whole)
        self.tasks_per_host = options.read("ntasks-per-node", lambda text: values.whole(text, 0)) or None
        bounds = options.read("nodes", _host_range)
        self.fewest_hosts, self.most_hosts = bounds[0] if bounds else None, bounds[1] if bounds else None
        self.cpus_per_task = options.read("cpus-per-task", values.whole)
        self.cpus_per_gpu = options.read("cpus-per-gpu", values.whole)
        self.least_cpus = options.read("mincpus", values.whole)
        self.mem, self.mem_per_cpu, self.mem_per_gpu = (options.read(name, read_memory) for name in MEMORY)
        listed = options.read("nodelist", host_names)
        self.hosts = listed or options.read("nodefile", lambda path: host_names(_in_file(path))) or []
        self.excluded = options.read("exclude", host_names) or []
        self.gpu_model: str | None = None
        # Other than GPUs.
        self.resources: dict[str, int] = {}
        self.gpus = options.read("gres", self._gres)
        self.gpus = options.read("gpus-per-node", self._gpus) or self.gpus
        self.gpus_in_all = options.read("gpus", self._gpus)
        self.gpus_per_task = options.read("gpus-per-task", self._gpus)
        if tasks_per_gpu := options.read("ntasks-per-gpu", values.whole):
            self._take_tasks_per_gpu(tasks_per_gpu)
        if self.gpus_per_task and not (self.tasks or self.tasks_per_host) and self.gpus_in_all:
            self.tasks = ceiling(self.gpus_in_all, self.gpus_per_task)

    def _gres(self, text: str) -> int | None:
        if text.lower() == "none":
            return 0
        gpus = None
        for name, kind, count in counted(text):
            if name.lower() == "gpu":
                gpus = (gpus or 0) + self._of_model(kind, count)
            elif kind:
                raise invalid(f"{quoted(name)} has no types here; leave out {quoted(kind)}")
            else:
                self.resources[name] = count
        return gpus

    def _gpus(self, text: str) -> int:
        match = re.fullmatch(r"(?:gpu:)?(?:([^:,]+):)?([^:,]+)", text)
        if not match:
            raise values.not_a("[TYPE:]COUNT", text)
        return self._of_model(match[1] or "", values.whole(match[2], 0))

    def _of_model(self, kind: str, count: int) -> int:
        # Slurm makes a type of a card's name by putting _ for each space.
        if model := kind.replace("_", " ") if count else "":
            if self.gpu_model not in (None, model):
                raise invalid("all of a job's GPUs are of one type")
            self.gpu_model = model
        return count

    def _take_tasks_per_gpu(self, each: int) -> None:
        if self.gpus:
            self.tasks_per_host = self.tasks_per_host or self.gpus * each
        elif self.gpus_in_all:
            self.tasks = self.tasks or self.gpus_in_all * each
        elif self.tasks:
            self.gpus_in_all = ceiling(self.tasks, each)
        else:
            raise bad_option("--ntasks-per-gpu needs --ntasks, --gpus or --gres")

    def fit_hosts_to_tasks(self) -> str | None:
        """Returns Slurm's warning, if there were more hosts than tasks."""
        asked, tasks = self.fewest_hosts or 0, self.tasks
        if not tasks or tasks >= asked:
            return None
        self.fewest_hosts = self.most_hosts = tasks
        return f"Warning: can't run {tasks} processes on {asked} nodes, setting nnodes to {tasks}"

    def cpus_of_a_task(self, hosts: int) -> int | None:
        """With what it needs for its GPUs and for --mincpus, on that many hosts."""
        each = self.tasks_per_host or ceiling(self.tasks or hosts, hosts)
        for_gpus = 0
        if per_gpu := self.cpus_per_gpu:
            for_gpus = (
                (self.gpus_per_task or 0) * per_gpu
                or ceiling((self.gpus or 0) * per_gpu, each)
                or ceiling((self.gpus_in_all or 0) * per_gpu, self.tasks or each * hosts)
            )
        return max(self.cpus_per_task or 0, for_gpus, ceiling(self.least_cpus or 0, each)) or None

    def fill_in(self, draft: Draft) -> None:
        if self.hosts and not self.fewest_hosts:
            by_tasks = ceiling(self.tasks, self.tasks_per_host or 1) if self.tasks else len(self.hosts)
            self.fewest_hosts, self.most_hosts = min(len(self.hosts), by_tasks), len(self.hosts)
        if self.hosts and (self.fewest_hosts or 0) > len(self.hosts):
            raise bad_option("--nodelist cannot be honoured with more --nodes than it names")
        hosts = self.fewest_hosts or ceiling(self.tasks or 1, self.tasks_per_host or self.tasks or 1)
        draft.tasks, draft.tasks_per_host = self.tasks, self.tasks_per_host
        draft.cpus_per_task, draft.min_hosts = self.cpus_of_a_task(hosts), self.fewest_hosts
        draft.max_hosts = None if self.most_hosts == self.fewest_hosts else self.most_hosts
        if self.hosts or self.excluded:
            draft.hosts = [*self.hosts, *(f"!{name}" for name in self.excluded)]
        draft.gpus, draft.gpu_model = self.gpus, self.gpu_model
        draft.gpus_per_task, draft.gpus_per_job = self.gpus_per_task or None, self.gpus_in_all or None
        if self.gpus_in_all == 0 and self.gpus is None:
            draft.gpus = 0
        draft.mem_per_host, draft.mem_per_slot = self.mem or None, self.mem_per_cpu or None
        # Snakemake sends --mem 1 for an array that names no memory.
        if self.mem == 2**20:
            self.mem = draft.mem_per_host = None
        if 0 in (self.mem, self.mem_per_cpu, self.mem_per_gpu):
            draft.mem_limit = 0
        elif per_gpu := self.mem_per_gpu:
            if self.gpus:
                draft.mem_per_host = per_gpu * self.gpus
            elif self.gpus_per_task:
                draft.mem_per_slot = ceiling(per_gpu * self.gpus_per_task, draft.cpus_per_task or 1)
            elif self.gpus_in_all:
                draft.mem = per_gpu * self.gpus_in_all
            else:
                raise bad_option("--mem-per-gpu needs --gpus, --gpus-per-node, --gpus-per-task or --gres")
