"""What a trainer makes of a server that is not a working vLLM. python/vllm_tests has real ones."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch

from lockstep import WeightSync

VLLM = {"/v1/models": {"data": [{"id": "policy"}]}, "/get_world_size": {"world_size": 1}}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append((self.path, self.headers["Authorization"]))
        self.rfile.read(int(self.headers["Content-Length"] or 0))
        status, body, headers = self.server.answer(self.path)
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    do_POST = do_GET

    def log_message(self, *args):
        pass


@pytest.fixture
def serve():
    """Return a function that starts a local server, given a function from a path to an answer."""
    servers = []

    def serve(answer):
        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        server.answer, server.requests = answer, []
        server.handle_error = lambda *_: None  # A trainer that gave up has closed its connection.
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        servers.append(server)
        return server

    yield serve
    for server in servers:
        server.shutdown()
        server.server_close()


def connect(to, **options):
    return WeightSync(send={"a": torch.ones(2)}, to=to, api_key="key", **options)


def without_the_backend(path):
    return (200, VLLM[path], {}) if path in VLLM else (500, {"error": {"message": "unset"}}, {})


def test_the_key_follows_no_redirect_and_no_proxy(serve, monkeypatch):
    other = serve(without_the_backend)
    server = serve(lambda path: (307, {}, {"Location": other.url + path}))
    monkeypatch.setenv("http_proxy", other.url)
    monkeypatch.setenv("no_proxy", "")
    with pytest.raises(ConnectionError, match="answered /v1/models with 307"):
        connect(f"{server.url}/v1/")
    assert server.requests == [("/v1/models", "Bearer key")]
    assert other.requests == []


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (lambda path: (401, {}, {}), "hint: pass its key as api_key"),
        (lambda path: (404, {}, {}), "hint: start it with VLLM_SERVER_DEV_MODE=1"),
        (lambda path: (200, {}, {}), "does not answer as vLLM does"),
        (without_the_backend, "with 500 'unset'\nhint: install Lockstep beside vLLM"),
    ],
)
def test_a_refusal_names_the_server_and_the_remedy(serve, answer, message):
    url = serve(answer).url
    with pytest.raises(ConnectionError, match=f"the server {url} ") as caught:
        connect(url)
    assert message in str(caught.value)


def test_two_urls_of_one_server_are_refused(serve):
    url = serve(without_the_backend).url
    with pytest.raises(ValueError, match="are one server"):
        connect([url, url.replace("127.0.0.1", "localhost")])


def test_a_silent_server_is_given_up_on(serve):
    done = threading.Event()
    url = serve(lambda path: done.wait() and without_the_backend(path)).url
    try:
        with pytest.raises(ConnectionError, match=r"is stuck|did not answer /v1/models in 0\.2 s"):
            connect(url, timeout=0.2)
    finally:
        done.set()
