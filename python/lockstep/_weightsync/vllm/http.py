"""Calls the routes of one vLLM server."""

import contextlib
import http.client
import json
import socket
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from typing import Any, Generic, TypeVar
from urllib.parse import urlsplit

Result = TypeVar("Result")

_SHARED_PORTS = 80, 443  # where a proxy may serve many names
_HINTS = {
    401: "pass its key as api_key, or set VLLM_API_KEY",
    404: "start it with VLLM_SERVER_DEV_MODE=1",
}


class ServerError(Exception):
    """A server is dead, stuck or has failed a request. The text goes after its URL."""


class RefusedError(ServerError):
    """It has answered, with an error."""


class Server:
    """Requests go straight to it, with no proxy or redirect that could carry the key elsewhere."""

    def __init__(self, url: str, api_key: str | None, timeout: float) -> None:
        parts = urlsplit(url) if isinstance(url, str) else None
        if not parts or parts.scheme not in ("http", "https") or not parts.hostname:
            raise ValueError(f"to= has {url!r}\nhint: give a URL such as 'http://host:8000'")
        if parts.username or parts.password:
            raise ValueError("a URL in to= has a user's name\nhint: pass the key as api_key")
        self.url, self.host, self._port = url, parts.hostname, parts.port
        self._secure = parts.scheme == "https"
        self._root = parts.path.rstrip("/").removesuffix("/v1")
        self._key, self._timeout = api_key, timeout
        self.reached_from = ""  # this machine's address on the last connection
        self.identity: Any = None  # after a request, the same for two URLs of one server
        self._open: set[socket.socket] = set()
        self._abandoned = False

    def get(self, route: str) -> Any:
        return self._request("GET", route, None, self._timeout)

    def post(self, route: str, body: Any = None, *, patient: bool = False) -> Any:
        """A patient request has no deadline: it lasts as long as a transfer, which has its own."""
        return self._request("POST", route, body, None if patient else self._timeout)

    def hang_up(self) -> None:
        """Fail the requests that other threads are waiting on."""
        for each in list(self._open):
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def abandon(self) -> None:
        """Hang up, and fail every later request, so that no thread goes on with an old sync."""
        self._abandoned = True
        self.hang_up()

    def _request(self, method: str, route: str, body: Any, timeout: float | None) -> Any:
        kind = http.client.HTTPSConnection if self._secure else http.client.HTTPConnection
        headers = {"Content-Type": "application/json"}
        headers |= {"Authorization": f"Bearer {self._key}"} if self._key else {}
        name = route.partition("?")[0]
        with contextlib.ExitStack() as stack:
            connection = kind(self.host, self._port, timeout=self._timeout)
            stack.callback(connection.close)
            try:
                connection.connect()
                self.reached_from = connection.sock.getsockname()[0]
                host, port, *_ = connection.sock.getpeername()
                self.identity = host, port, self._root, self.host if port in _SHARED_PORTS else ""
                connection.sock.settimeout(timeout)
                self._open.add(connection.sock)
                stack.callback(self._open.discard, connection.sock)
                if self._abandoned:
                    raise ServerError(f"was not sent {name}, since the sync has ended")
                text = None if body is None else json.dumps(body)
                connection.request(method, self._root + route, text, headers)
                response = connection.getresponse()
                content = response.read()
            except TimeoutError:
                raise ServerError(f"did not answer {name} in {self._timeout:g} s") from None
            except (OSError, http.client.HTTPException) as error:
                raise ServerError(f"did not answer {name}: {error}") from None
        if response.status == http.client.OK:
            with contextlib.suppress(ValueError):
                return json.loads(content)
        hint = f"\nhint: {_HINTS[response.status]}" if response.status in _HINTS else ""
        raise RefusedError(f"answered {name} with {response.status} {_reason(content)!r}{hint}")


def _reason(content: bytes) -> str:
    with contextlib.suppress(ValueError, TypeError, KeyError):
        return str(json.loads(content)["error"]["message"])[:1000]
    return content[:200].decode(errors="replace")


class Calls(Generic[Result]):
    """Runs a function for each server, all at once.

    Args:
        on_failure: Is called, from any thread, as soon as one fails.
    """

    def __init__(
        self,
        servers: Iterable[Server],
        function: Callable[[Server], Result],
        on_failure: Callable[[], None] = lambda: None,
    ) -> None:
        self._futures: dict[Server, Future[Result]] = {server: Future() for server in servers}

        def call(server: Server) -> None:
            try:
                self._futures[server].set_result(function(server))
            except Exception as error:
                self._futures[server].set_exception(error)
                on_failure()

        for server in self._futures:
            threading.Thread(target=call, args=[server], daemon=True).start()

    def finish(self, patience: float) -> tuple[dict[Server, Result], dict[str, str]]:
        """Return the results, and by URL what went wrong with the other servers."""
        wait(self._futures.values(), patience)
        results, failures = {}, {}
        for server, future in self._futures.items():
            if not future.done():
                failures[server.url] = "is stuck"
                server.hang_up()
            elif isinstance(error := future.exception(), ServerError):
                failures[server.url] = str(error)
            else:
                results[server] = future.result()
        return results, failures
