"""Serves one claim. The argument is the job's id, which names its uploads and its log."""

import asyncio
import base64
import json
import signal
import sys
from functools import partial
from pathlib import Path
from typing import NoReturn

import ray
from ray.experimental import internal_kv

from .allocation import Allocation, Refusal
from .link import ANSWER, WAITING, Lapse, Link
from .relay import race, relay


async def main(job: str) -> None:
    ray.init(log_to_driver=False)
    stopped = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stopped.set)
    logs = Path(ray._private.worker.global_worker.node.get_logs_dir_path())
    link = Link(logs / job, partial(take_upload, job))
    allocation = Allocation()
    try:
        await race(serve(link, allocation), stopped.wait())
    finally:
        await allocation.release()
        link.close()
        internal_kv._internal_kv_del(f"gcs://{job}-", del_by_prefix=True)


async def serve(link: Link, allocation: Allocation) -> None:
    def waiting(reason: str) -> None:
        link.send(WAITING, payload=reason.encode())

    claim = json.loads((await link.receive()).payload)
    allocation.autoscales = claim["autoscales"]
    try:
        agents = await race(allocation.grant(claim["bundles"], claim["args"], waiting), watch(link))
    except Refusal as refusal:
        link.send(ANSWER, payload=json.dumps(refusal.args[0]).encode())
        await watch(link)  # The driver stops the job once it has read that.
    link.send(ANSWER, payload=json.dumps({"agents": agents}).encode())
    ports = [(agent["address"], port(agent["greeting"])) for agent in agents]
    await race(outlast(allocation), relay(link, ports))


async def outlast(allocation: Allocation) -> None:
    await allocation.wait()
    await asyncio.sleep(1)  # for the last agent's last words to pass the tunnel


async def watch(link: Link) -> NoReturn:
    """Raises Lapse when the driver is gone."""
    while True:
        await link.receive()


def take_upload(job: str, number: int) -> bytes | None:
    key = f"gcs://{job}-{number}.zip"
    upload: bytes | None = internal_kv._internal_kv_get(key)
    if upload is not None:
        internal_kv._internal_kv_del(key)
    return upload


def port(greeting: str) -> int:
    """Returns the port in an agent.Greeting, or 0: a bad greeting is the driver's to report."""
    try:
        return int(json.loads(base64.urlsafe_b64decode(greeting + "=="))["Port"])
    except (ValueError, TypeError, KeyError):
        return 0


if __name__ == "__main__":
    try:
        asyncio.run(main(sys.argv[1]))
    except Lapse as lapse:
        sys.exit(str(lapse))
