"""Makes HTTP requests to vLLM servers."""

import contextlib
import json
import socket
import threading
import urllib.request
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import Future, wait
from http import HTTPStatus
from http.client import HTTPException
from typing import Any, Generic, NamedTuple, TypeVar
from urllib.error import URLError
from urllib.parse import urlsplit

Result = TypeVar("Result")

_DEFAULT_PORTS = {"http": 80, "https": 443}
_HINTS: dict[int, str] = {
    HTTPStatus.UNAUTHORIZED: "pass its key as api_key, or set VLLM_API_KEY",
    HTTPStatus.NOT_FOUND: "start it with VLLM_SERVER_DEV_MODE=1",
}


class ServerError(Exception):
    """A server is dead or stuck, or has failed a request.

    Attributes:
        problem: Completes a sentence that starts with "the server URL".
        hint: What the user can do about the problem, if that is known.
    """

    def __init__(self, problem: str, hint: str = "") -> None:
        super().__init__(f"{problem}\nhint: {hint}" if hint else problem)
        self.problem, self.hint = problem, hint


class RefusedError(ServerError):
    """A server has answered a request with an error."""


class ServerRoute(NamedTuple):
    """How this machine reaches a server.

    Attributes:
        own_address: This machine's address on that route.
        identity: A value that is equal for two URLs of the same server.
    """

    own_address: str
    identity: Hashable


class Server:
    """A client of one server."""

    def __init__(self, url: str, api_key: str | None, timeout: float) -> None:
        parts = urlsplit(url) if isinstance(url, str) else None
        if not parts or parts.scheme not in _DEFAULT_PORTS or not parts.hostname:
            raise ValueError(f"to= has {url!r}\nhint: give a URL such as 'http://host:8000'")
        if parts.username or parts.password:
            raise ValueError("a URL in to= has a user's name\nhint: pass the key as api_key")
        self.url, self._timeout = url, timeout
        self._host, self._port = parts.hostname, parts.port or _DEFAULT_PORTS[parts.scheme]
        self._path = parts.path.rstrip("/").removesuffix("/v1")
        self._root = f"{parts.scheme}://{parts.netloc}{self._path}"
        self._headers = {"Content-Type": "application/json"}
        self._headers |= {"Authorization": f"Bearer {api_key}"} if api_key else {}
        # With only these handlers, no proxy or redirect can take the key to another host.
        self._opener = urllib.request.OpenerDirector()
        self._opener.add_handler(urllib.request.HTTPHandler())
        self._opener.add_handler(urllib.request.HTTPSHandler())
        self._abandoned = False

    def get(self, path: str) -> Any:
        return self._request("GET", path, None, self._timeout)

    def post(self, path: str, body: Any = None, *, deadline: bool = True) -> Any:
        """Pass ``deadline=False`` for a request that waits for a transfer or a wake-up."""
        return self._request("POST", path, body, self._timeout if deadline else None)

    def abandon(self) -> None:
        """Make all later requests fail, so that no thread carries on with a sync that has ended."""
        self._abandoned = True

    def find_route(self) -> ServerRoute:
        try:
            with socket.create_connection((self._host, self._port), self._timeout) as connection:
                own_address, address = connection.getsockname()[0], connection.getpeername()[0]
        except OSError as error:
            raise ServerError(f"did not answer: {error}") from None
        # On a default port, one proxy may stand for several servers that differ only in name.
        name = self._host if self._port in _DEFAULT_PORTS.values() else ""
        return ServerRoute(own_address, (address, self._port, self._path, name))

    def _request(self, method: str, path: str, body: Any, timeout: float | None) -> Any:
        name = path.partition("?")[0]
        if self._abandoned:
            raise ServerError(f"was not sent {name}, since the sync has ended")
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self._root + path, data, self._headers, method=method)
        try:
            with self._opener.open(request, timeout=timeout) as response:
                status, content = response.status, response.read()
        except (OSError, HTTPException) as error:
            reason = error.reason if isinstance(error, URLError) else error
            if isinstance(reason, TimeoutError) and timeout is not None:
                raise ServerError(f"did not answer {name} in {timeout:g} s") from None
            raise ServerError(f"did not answer {name}: {reason}") from None
        if status == HTTPStatus.OK:
            with contextlib.suppress(ValueError):
                return json.loads(content)
        problem = f"answered {name} with {status} {_error_text(content)!r}"
        raise RefusedError(problem, _HINTS.get(status, ""))


def _error_text(content: bytes) -> str:
    """Return the message in one of vLLM's error responses, or the start of any other response."""
    with contextlib.suppress(ValueError, TypeError, KeyError):
        return str(json.loads(content)["error"]["message"])[:1000]
    return content[:200].decode(errors="replace")


class ParallelCalls(Generic[Result]):
    """Calls a function for each server, each call in a thread of its own.

    A ThreadPoolExecutor would keep the process from exiting while a stuck server has a request.

    Args:
        on_failure: Called, from the failing call's thread, as soon as a call fails.
    """

    def __init__(
        self,
        servers: Iterable[Server],
        function: Callable[[Server], Result],
        on_failure: Callable[[], None] = lambda: None,
    ) -> None:
        self.futures: dict[Server, Future[Result]] = {server: Future() for server in servers}

        def call(server: Server) -> None:
            try:
                self.futures[server].set_result(function(server))
            except Exception as error:
                self.futures[server].set_exception(error)
                on_failure()

        for server in self.futures:
            threading.Thread(target=call, args=[server], daemon=True).start()

    def wait(self, seconds: float) -> tuple[dict[Server, Result], dict[Server, ServerError]]:
        """Return the results, and the errors of the servers that failed or are not done in time."""
        wait(self.futures.values(), seconds)
        results, errors = {}, {}
        for server, future in self.futures.items():
            if not future.done():
                errors[server] = ServerError("is stuck")
            elif isinstance(error := future.exception(), ServerError):
                errors[server] = error
            else:
                results[server] = future.result()
        return results, errors
