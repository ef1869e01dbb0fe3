"""Hosts with a network namespace and a host name each, on a bridge in the master's namespace."""

import os
import shutil
import subprocess

from tests.e2e.lab import eventually, missing, require_root

_SUBNET = "10.77.0"


class Network:
    """A namespace lasts as long as a process is in it, so nothing is named and nothing can be left behind."""

    def __init__(self, lab):
        require_root()
        if not all(map(shutil.which, ("ip", "nft", "nsenter", "unshare"))):
            missing("iproute2, nftables and util-linux")
        self._lab = lab
        self._holders = {}

    def start(self, config="", hosts=("a", "b", "c"), cgroup=True, **cluster):
        lab = self._lab
        addresses = {name: f"{_SUBNET}.{number}" for number, name in enumerate(("master", *hosts), 1)}
        lines = ["127.0.0.1 localhost", *(f"{address} {name}" for name, address in addresses.items())]
        (lab.root / "hosts").write_text("\n".join(lines) + "\n")
        for name, address in addresses.items():
            self._make(name)
            if name == "master":
                self.run(name, "ip link add eth0 type bridge")
            else:
                self.run(
                    name,
                    f"ip link add eth0 type veth peer name to-{name} netns {self._holders['master'].pid}",
                )
                self.run("master", f"ip link set to-{name} master eth0 up")
            self.run(name, f"ip address add {address}/24 dev eth0; ip link set eth0 up; ip link set lo up")
        lab.start(config, (), listen=addresses["master"], prefix=self.prefix("master"), **cluster)
        for agent in [lab.add_agent(name, cgroup, wait=False, prefix=self.prefix(name)) for name in hosts]:
            agent.ready()
        return lab

    def _make(self, name):
        ready = self._lab.root / f"{name}.namespace"
        setup = f"hostname {name}; mount --bind {self._lab.root}/hosts /etc/hosts; touch {ready}; exec cat"
        command = ["unshare", "--net", "--uts", "--mount", "sh", "-ec", setup]
        self._holders[name] = subprocess.Popen(command, stdin=subprocess.PIPE, env=self._lab.env)
        eventually(ready.exists)
        assert os.readlink(f"/proc/{self._holders[name].pid}/ns/net") != os.readlink("/proc/self/ns/net")

    def prefix(self, name):
        return ["nsenter", "--target", str(self._holders[name].pid), "--net", "--uts", "--mount"]

    def run(self, name, shell):
        subprocess.run([*self.prefix(name), "sh", "-ec", shell], check=True)

    def drop(self, name, match=""):
        """Drops what matches, in both directions, before it reaches the other side."""
        for where, also in ((name, "iifname eth0"), ("master", f"ip saddr {name}")):
            chain = f"chain input {{ type filter hook input priority 0; {also} {match} drop; }}"
            self.run(where, f"nft 'table ip faults_{name} {{ {chain}; }}'")

    def heal(self, name):
        for where in (name, "master"):
            self.run(where, f"nft delete table ip faults_{name}")

    def close(self):
        for holder in self._holders.values():
            holder.communicate()
