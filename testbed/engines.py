"""How to start Ray and Slurm. The first node is the head."""

import json
import os
import secrets
import stat
import urllib.request
from pathlib import Path

from host import BRIDGE, CHECKOUT, HERE, Host

CPUS = GPUS = 2
SSD_NODE = "node2"


class Ray:
    PORT = 8265

    def __init__(self, nodes: list[Host], token: bool):
        self.head = nodes[0]
        self.environment = {
            "PATH": f"{CHECKOUT}/.venv-ray/bin:{os.environ['PATH']}",
            "RAY_ADDRESS": f"http://{self.head.address}:{self.PORT}",
            # With the bootstrap file below, these keep Ray from probing outside addresses.
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "disabled:",
            "PYTHONPATH": str(HERE / "site"),
            "RAY_AUTH_MODE": "disabled",
            "LOCKSTEP_TESTBED_BRIDGE": BRIDGE,
        }
        if token:
            self.environment |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}

    def start(self, node: Host, env: dict[str, str]) -> None:
        (node.disk / "tmp/home/ray_bootstrap_config.yaml").write_text("{}\n")
        command = ["ray", "start", f"--node-ip-address={node.address}", "--disable-usage-stats"]
        command += [f"--num-cpus={CPUS}", f"--num-gpus={GPUS}", f"--object-store-memory={2 << 30}"]
        if node is self.head:
            command += ["--head", f"--dashboard-host={node.address}"]
        else:
            command += [f"--address={self.head.address}:6379"]
        if node.name == SSD_NODE:
            command += ['--resources={"ssd": 1}']
        node.run(command, {name: env[name] for name in env if name != "RAY_ADDRESS"})

    def sees(self, node: Host, since: float) -> bool:
        """Reports whether a node has joined since a time, and no earlier self of it is listed."""
        request = urllib.request.Request(self.environment["RAY_ADDRESS"] + "/api/v0/nodes?detail=1")
        if token := self.environment.get("RAY_AUTH_TOKEN"):
            request.add_header("Authorization", f"Bearer {token}")
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with direct.open(request, timeout=10) as reply:
                rows = json.load(reply)["data"]["result"]["result"]
        except OSError:
            return False
        alive = [r for r in rows if r["node_ip"] == node.address and r["state"] == "ALIVE"]
        return len(alive) == 1 and alive[0]["start_time_ms"] >= since * 1000


class Slurm:
    def __init__(self, nodes: list[Host], etc: Path):
        self.head, self.key = nodes[0], etc / "munge.key"
        self.environment = {"SLURM_CONF": str(etc / "slurm.conf")}
        self.key.touch(0o600)
        self.key.write_bytes(secrets.token_bytes(128))

        for gpu in range(GPUS):
            os.mknod(etc / f"gpu{gpu}", stat.S_IFCHR | 0o666, os.makedev(1, 3))  # as /dev/null
        (etc / "gres.conf").write_text(
            f"Name=gpu File={etc}/gpu[0-{GPUS - 1}]\n"
            f"NodeName={SSD_NODE} Name=ssd Count=1 Flags=CountOnly\n"
        )
        lines = [(HERE / "slurm.conf").read_text()]
        lines.append(f"SlurmctldHost={self.head.name}({self.head.address})")
        for node in nodes:
            gres = f"gpu:{GPUS}" + ",ssd:1" * (node.name == SSD_NODE)
            lines.append(
                f"NodeName={node.name} NodeAddr={node.address} "
                f"CPUs={CPUS} RealMemory=4096 Gres={gres}"
            )
        (etc / "slurm.conf").write_text("\n".join(lines) + "\n")

    def start(self, node: Host, env: dict[str, str]) -> None:
        files = ["--socket=/tmp/munge.sock", f"--key-file={self.key}"]
        files += [f"--{kind}-file=/tmp/munge.{kind}" for kind in ("log", "pid", "seed")]
        node.run(["/usr/sbin/munged", "--force", *files], env)
        if node is self.head:
            node.run(["/usr/sbin/slurmctld"], env)
        elif node.boots > 1:  # end its jobs, as the controller does when it notices a reboot
            self.update(node, "State=DOWN", "Reason=reboot")
        node.run(["/usr/sbin/slurmd"], env)

    def update(self, node: Host, *settings: str) -> None:
        command = ["scontrol", "update", f"NodeName={node.name}", *settings]
        self.head.run(command, os.environ | self.environment)

    def sees(self, node: Host, since: float) -> bool:
        command = ["sinfo", "--noheader", f"--nodes={node.name}", "--format=%T"]
        states = set(self.head.run(command, os.environ | self.environment).split())
        return bool(states) and states <= {"idle", "mixed", "completing"}  # an old job may linger
