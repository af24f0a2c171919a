"""A host: namespaces and disks of its own, on the rack's bridge."""

import contextlib
import ctypes
import os
import shutil
import signal
import subprocess
from pathlib import Path

HERE = Path(__file__).resolve().parent
CHECKOUT = HERE.parent
BRIDGE = "10.77.0.1"
NSENTER = shutil.which("nsenter")


def ip(command: str) -> None:
    subprocess.run(["ip", *command.split()], check=True)


@contextlib.contextmanager
def children_beside(pid: int):
    """Has this thread's children born in the PID namespace of another process.

    nsenter would fork for that, and then stand between a command and its signals.
    """

    def join(process: int | str) -> None:
        with open(f"/proc/{process}/ns/pid") as namespace:
            if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), 0):
                raise OSError(ctypes.get_errno(), "cannot enter a PID namespace")

    join(pid)
    try:
        yield
    finally:
        join("self")


class Host:
    def __init__(self, directory: Path, name: str, address: str | None):
        self.directory, self.name, self.address = directory, name, address
        self.disk = directory / "hosts" / name
        self.pid: int | None = None  # of its first process, in the machine's /proc
        self.boots = 0
        self.unrouted = 0  # packets for which it had no route, up to its last death

    @property
    def port(self) -> str:
        """Its link's end on the bridge. The link of an earlier boot may linger."""
        return f"{self.name}-{self.boots}"

    def boot(self) -> None:
        shutil.rmtree(self.disk / "tmp", ignore_errors=True)
        for name in "scratch", "tmp/home":
            (self.disk / name).mkdir(parents=True, exist_ok=True)
        (self.disk / "tmp").chmod(0o1777)
        isolate = ["unshare", "--net", "--uts", "--ipc", "--mount", "--pid", "--fork"]
        self.keeper = subprocess.Popen(
            [*isolate, HERE / "boot", self.directory, self.name, CHECKOUT],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        line = self.keeper.stdout.readline().strip()
        if not line.isdigit():
            raise RuntimeError(f"{self.name} did not boot: {line}")
        self.pid = int(line)
        self.boots += 1
        if self.address:
            self.plug_in()

    def plug_in(self) -> None:
        mac = f"02:00:00:00:00:{self.address.split('.')[-1]}"  # so ARP caches outlive a reboot
        peer = f"eth0 address {mac} netns /proc/{self.pid}/ns/net"
        ip(f"link add {self.port} up master bridge0 type veth peer name {peer}")
        self.run(["ip", "address", "add", f"{self.address}/24", "dev", "eth0"])
        self.run(["ip", "link", "set", "eth0", "up"])

    def start(self, command: list, cwd: str = "/", **options) -> subprocess.Popen:
        if self.pid is None:
            raise RuntimeError(f"{self.name} is dead")
        if not os.path.isdir(f"/proc/{self.pid}/root{cwd}"):
            cwd = "/"
        enter = [NSENTER, f"--target={self.pid}", "--net", "--uts", "--ipc", "--mount"]
        with children_beside(self.pid):
            return subprocess.Popen(
                [*enter, "/usr/bin/env", f"--chdir={cwd}", *command],
                start_new_session=True,
                **options,
            )

    def run(self, command: list, env: dict[str, str] | None = None) -> str:
        """Runs a command that must succeed. A daemon that it leaves belongs to the host."""
        with open(self.disk / "boot.log", "a+") as log:
            start = log.tell()
            status = self.start(
                command, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            ).wait()
            log.seek(start)
            output = log.read()
        if status:
            raise RuntimeError(f"{self.name}: {command[0]} failed:\n{output}")
        return output

    def cut(self) -> None:
        ip(f"link set {self.port} nomaster")

    def kill(self) -> None:
        if self.pid is None:
            return
        names, counts = Path(f"/proc/{self.pid}/net/snmp").read_text().splitlines()[:2]
        self.unrouted += int(counts.split()[names.split().index("OutNoRoutes")])
        # The rack knows the process by another number, so it goes by the directory.
        process = os.open(f"/proc/{self.pid}", os.O_DIRECTORY)
        signal.pidfd_send_signal(process, signal.SIGKILL)
        os.close(process)
        self.keeper.communicate()
        self.pid = None
