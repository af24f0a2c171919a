"""The rack holds a cluster: a bridge with no route out, and the hosts on it.

It is the first process of a PID namespace that contains them all, so none outlives it.
"""

import argparse
import contextlib
import json
import os
import shlex
import shutil
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from control import exit_status
from engines import Ray, Slurm
from host import BRIDGE, HERE, Host, ip

JOIN_TIMEOUT = 180  # seconds


class Rack:
    def __init__(self, directory: Path, engine: str, token: bool):
        self.directory = directory
        self.nodes = [Host(directory, f"node{i}", f"10.77.0.{10 + i}") for i in range(3)]
        self.outside = Host(directory, "outside", None)
        self.hosts = {host.name: host for host in [*self.nodes, self.outside]}
        self.finished = threading.Event()

        for name in "etc", "scratch", "small", "shared":
            (directory / name).mkdir()
        names = "".join(f"{node.address} {node.name}\n" for node in self.nodes)
        (directory / "etc/hosts").write_text("127.0.0.1 localhost outside\n" + names)
        (directory / "etc/resolv.conf").write_text("nameserver 127.0.0.1\n")
        control = [sys.executable, "-IS", str(HERE / "control.py"), str(directory)]
        (directory / "control").write_text(f'#!/bin/sh\nexec {shlex.join(control)} "$@"\n')
        (directory / "control").chmod(0o755)

        self.engine = (
            Ray(self.nodes, token) if engine == "ray" else Slurm(self.nodes, directory / "etc")
        )
        self.environment = self.engine.environment | {
            "HOME": "/tmp/home",
            "TMPDIR": "/tmp",
            "LOCKSTEP_TESTBED": str(directory / "control"),
            "LOCKSTEP_TESTBED_SCRATCH": str(directory / "scratch"),
            "LOCKSTEP_TESTBED_SMALL": str(directory / "small"),
            "LOCKSTEP_TESTBED_SHARED": str(directory / "shared"),
        }

    def up(self) -> None:
        ip("link set lo up")
        ip("link add bridge0 up address 02:00:00:00:00:01 type bridge")
        ip(f"address add {BRIDGE}/24 dev bridge0")
        head, *others = self.nodes
        self.join(head)
        with ThreadPoolExecutor() as pool:
            list(pool.map(self.join, others))
        if isinstance(self.engine, Ray):
            self.forward_dashboard()
        entry = {"pid": head.pid, "environment": self.environment}
        (self.directory / "head.json").touch(0o600)
        (self.directory / "head.json").write_text(json.dumps(entry))

    def join(self, node: Host) -> None:
        began = time.time()
        node.boot()
        self.engine.start(node, {"PATH": os.environ["PATH"], "LANG": "C.UTF-8"} | self.environment)
        while not self.engine.sees(node, began):
            if time.time() > began + JOIN_TIMEOUT:
                raise RuntimeError(f"{node.name} did not join in {JOIN_TIMEOUT} s")
            time.sleep(0.2)

    def forward_dashboard(self) -> None:
        """Boots the outside host, with a tunnel such as `ssh -L` makes and no Python."""
        head, tunnel = self.nodes[0], self.directory / "dashboard.sock"
        listen = f"TCP-LISTEN:{Ray.PORT},bind=127.0.0.1,backlog=128,fork"
        self.outside.boot()
        for host, ends in [
            (head, [f"UNIX-LISTEN:{tunnel},backlog=128,fork", f"TCP:{head.address}:{Ray.PORT}"]),
            (self.outside, [listen, f"UNIX:{tunnel}"]),
        ]:
            host.run(["setsid", "--fork", "socat", *ends])
        (self.directory / "bin").mkdir()
        for program in Path("/usr/bin").iterdir():
            if not program.name.startswith("python"):
                (self.directory / "bin" / program.name).symlink_to(program)

    def down(self) -> None:
        for host in self.hosts.values():
            host.kill()
        shutil.rmtree(self.directory, ignore_errors=True)

    def check_isolation(self) -> None:
        if counts := [f"{n.name}: {n.unrouted}" for n in self.nodes if n.unrouted]:
            raise RuntimeError(f"something tried to reach out (OutNoRoutes on {', '.join(counts)})")

    def serve(self, listener: socket.socket) -> None:
        while True:
            background(self.answer, Client(listener.accept()[0]))

    def answer(self, client: "Client") -> None:
        try:
            client.receive()
            status = self.obey(client)
        except Exception as error:
            os.write(client.streams[2], f"testbed: {error}\n".encode())
            status = 125
        client.reply(status)
        if client.args == ["down"]:
            self.finished.set()

    def obey(self, client: "Client") -> int:
        match client.args:
            case ["on", name, *command] if name in self.hosts and command:
                return client.run(self.hosts[name], command)
            case ["outside", *command] if self.outside.pid and command:
                client.env["PATH"] = str(self.directory / "bin")
                client.env["RAY_ADDRESS"] = f"http://127.0.0.1:{Ray.PORT}"
                return client.run(self.outside, command)
            case ["kill", name] if name in self.hosts:
                self.hosts[name].kill()
            case ["cut", name] if name in self.hosts:
                self.hosts[name].cut()
            case ["restore", ("node1" | "node2") as name]:
                self.hosts[name].kill()
                self.join(self.hosts[name])
            case ["down"]:
                self.down()
                self.check_isolation()
            case args:
                raise ValueError(f"cannot {shlex.join(args)!r}; see the top of {HERE / 'run'}")
        return 0


class Client:
    """The other end of control.request."""

    def __init__(self, connection: socket.socket):
        self.connection = connection
        self.reader = connection.makefile("rb")

    def receive(self) -> None:
        self.streams = socket.recv_fds(self.connection, 1, 3)[1]
        message = json.loads(self.reader.readline())
        self.args, self.env, self.cwd = message["args"], message["env"], message["cwd"]

    def run(self, host: Host, command: list[str]) -> int:
        stdin, stdout, stderr = self.streams
        process = host.start(
            command, self.cwd, env=self.env, stdin=stdin, stdout=stdout, stderr=stderr
        )
        background(self.forward_signals, process)
        return exit_status(process.wait())

    def forward_signals(self, process: subprocess.Popen) -> None:
        with contextlib.suppress(OSError):
            while number := self.reader.read(1):
                process.send_signal(number[0])
        process.kill()

    def reply(self, status: int) -> None:
        for stream in self.streams:
            os.close(stream)
        with self.connection, contextlib.suppress(OSError):  # the client may be dead
            self.connection.send(bytes([status]))


def background(function, *args) -> None:
    threading.Thread(target=function, args=args, daemon=True).start()


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("engine")
    parser.add_argument("directory", type=Path)
    parser.add_argument("--token", action="store_true")
    parser.add_argument("--keep", action="store_true", help="outlive standard input")
    args = parser.parse_args()

    with contextlib.ExitStack() as cleanup:
        cleanup.callback(shutil.rmtree, args.directory, ignore_errors=True)
        rack = Rack(args.directory, args.engine, args.token)
        cleanup.callback(rack.down)
        rack.up()
        address = str(args.directory / "rack.sock")
        background(rack.serve, socket.create_server(address, family=socket.AF_UNIX))
        print("up", flush=True)
        if not args.keep:
            background(lambda: (os.read(0, 1), rack.finished.set()))
        rack.finished.wait()


if __name__ == "__main__":
    main()
