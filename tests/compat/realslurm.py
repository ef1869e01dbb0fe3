"""Debian's Slurm, with several nodes on one machine, in network, process, mount and host-name namespaces of its own."""

import os
import shutil
import stat
import subprocess
import tempfile
from pathlib import Path

from tests.e2e.lab import eventually, missing, require_root

_CONF = """ClusterName=rmgr
SlurmctldHost=localhost
SlurmUser=root
AuthInfo=socket={root}/munge.sock
StateSaveLocation={root}
SlurmdSpoolDir={root}/spool-%n
SlurmctldPidFile={root}/slurmctld.pid
SlurmdPidFile={root}/%n.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
DefMemPerCPU=1
GresTypes=gpu
MpiDefault=none
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1
NodeName=DEFAULT CPUs={cpus} RealMemory=8000 Gres=gpu:{gpus}
{nodes}
PartitionName=normal Nodes=ALL Default=YES State=UP
"""
# The shell stays as the first process, to reap orphans. All in the namespaces ends with it.
_DAEMONS = """
ip link set lo up; hostname localhost
# With no other address, getaddrinfo gives none for localhost either.
ip address add 192.0.2.1/32 dev lo
munged --force --socket=$PWD/munge.sock --key-file=$PWD/munge.key --pid-file=$PWD/munge.pid \
  --log-file=$PWD/munge.log --seed-file=$PWD/munge.seed
slurmctld -D &
for node; do slurmd -D -N $node & done
touch started; wait
"""


class RealSlurm:
    def __init__(self, nodes, cpus, gpus):
        require_root()
        if not shutil.which("slurmctld"):
            missing("Debian's slurmctld, slurmd and munge")
        self.root = Path(tempfile.mkdtemp(prefix="rmgr-slurm-"))
        self.work = self.root / "work"
        self.work.mkdir()
        self._write_files(nodes, cpus, gpus)
        self._env = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin", "SLURM_CONF": str(self.root / "slurm.conf")}
        apart = ["unshare", "--net", "--pid", "--uts", "--mount-proc", "--fork", "--kill-child"]
        with open(self.root / "log", "wb") as log:
            self._holder = subprocess.Popen(
                [*apart, "sh", "-c", _DAEMONS, "sh", *nodes], cwd=self.root, env=self._env, stderr=log
            )

    def _write_files(self, nodes, cpus, gpus):
        (self.root / "munge.key").write_bytes(os.urandom(128))
        (self.root / "munge.key").chmod(0o400)
        lines = "\n".join(
            f"NodeName={name} NodeHostname=localhost Port={17000 + at}" for at, name in enumerate(nodes)
        )
        (self.root / "slurm.conf").write_text(_CONF.format(root=self.root, cpus=cpus, gpus=gpus, nodes=lines))
        for number in range(gpus):
            os.mknod(self.root / f"gpu{number}", stat.S_IFCHR, os.stat(os.devnull).st_rdev)
        (self.root / "gres.conf").write_text(f"Name=gpu File={self.root}/gpu[0-{gpus - 1}]\n")

    def until_idle(self):
        eventually((self.root / "started").exists, (self.root / "log").read_text)
        eventually(lambda: self.run("sinfo -ho %t").stdout == "idle\n", (self.root / "log").read_text)

    def run(self, line, input=""):
        first = Path(f"/proc/{self._holder.pid}/task/{self._holder.pid}/children").read_text().strip()
        enter = ["nsenter", "--target", first, "--net", "--pid", "--uts", "--mount", f"--wd={self.work}"]
        return subprocess.run(
            [*enter, "sh", "-c", line], input=input, env=self._env, capture_output=True, text=True, timeout=90
        )

    def close(self):
        self._holder.kill()
        self._holder.wait()
        shutil.rmtree(self.root, ignore_errors=True)
