"""The shim's link and relay without Ray: python3 -m testdata.relay FOLDER JOB LAPSE PORT..."""

import asyncio
import sys
from pathlib import Path

from lockstep_shim import link, relay

directory, job, lapse, *ports = sys.argv[1:]


def take(number: int) -> bytes | None:
    path = Path(directory, f"{job}-{number}.zip")
    if not path.exists():
        return None
    upload = path.read_bytes()
    path.unlink()
    return upload


link.LAPSE = float(lapse)
agents = [("127.0.0.1", int(port)) for port in ports]
asyncio.run(relay.relay(link.Link(Path(directory, job), take), agents))
