"""Starts and asks a stock ``vllm serve``, for the tests and the benchmark."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import time
import urllib.request
from pathlib import Path
from typing import Any

KEY = "test-key"

_FLAGS = [
    *("--host=127.0.0.1", f"--api-key={KEY}", "--served-model-name=policy", "--dtype=float32"),
    *("--enforce-eager", "--skip-tokenizer-init", "--max-model-len=512", "--block-size=32"),
    *("--kv-cache-memory-bytes=67108864", '--weight-transfer-config={"backend": "lockstep"}'),
]


class Client:
    def __init__(self, url: str) -> None:
        self.url = url

    def ask(self, route: str, body: Any = None) -> Any:
        """POST if there is a body, and otherwise GET."""
        headers = {"Authorization": f"Bearer {KEY}", "Content-Type": "application/json"}
        data = None if body is None else json.dumps(body).encode()
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(urllib.request.Request(self.url + route, data, headers), None, 200) as r:
            return json.loads(r.read() or "null")

    def complete(self, prompt: list[int], **options: Any) -> Any:
        request = {"model": "policy", "prompt": prompt, "max_tokens": 1, "temperature": 0}
        return self.ask("/v1/completions", request | {"return_token_ids": True} | options)


class Server(Client):
    """It starts in the background, with its output in a file beside the model."""

    def __init__(self, model: Path, *flags: str, **env: str) -> None:
        if len(Path("/proc/net/route").read_text().splitlines()) > 1:
            raise RuntimeError("vLLM must have no route out\nhint: run under testbed/vllm/isolated")
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        super().__init__(f"http://127.0.0.1:{port}")
        self._command = ["vllm", "serve", str(model), f"--port={port}", *_FLAGS, *flags]
        self._env = os.environ | {"VLLM_SERVER_DEV_MODE": "1"} | env
        self.log = model / f"{port}.log"
        self.start()

    def start(self) -> None:
        with self.log.open("a") as log:
            self._process = subprocess.Popen(
                self._command, env=self._env, stdout=log, stderr=log, start_new_session=True
            )
        self.group = self._process.pid

    def wait(self) -> "Server":
        deadline = time.monotonic() + 600
        while self._process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError):
                self.ask("/v1/models")
                return self
            time.sleep(0.5)
        raise RuntimeError(f"vLLM did not start:\n{self.log.read_text()[-5000:]}")

    def close(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.group, signal.SIGKILL)
        self._process.wait()
