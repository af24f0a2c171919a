"""Builds the site as ``make docs`` does, and opens it in Chromium."""

import json
import re
import subprocess
import sys
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest
from selenium.webdriver.support.wait import WebDriverWait

import lockstep
from chromium import open_chromium
from manual import GUIDES, ROOT, TUTORIALS

PAGES = [page.replace(".md", ".html") for page in [*GUIDES, *TUTORIALS, "CHANGELOG.md"]]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    directory = tmp_path_factory.mktemp("site")
    flags = ["--quiet", "--fail-on-warning", "--conf-dir", "docs"]
    subprocess.run([sys.executable, "-m", "sphinx", *flags, ".", directory], cwd=ROOT, check=True)
    return directory


@pytest.fixture(scope="module")
def url(site):
    handler = partial(SimpleHTTPRequestHandler, directory=site)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


@pytest.fixture(scope="module")
def browser():
    with open_chromium() as chrome:
        yield chrome


def links(browser, selector):
    return [a.get_attribute("href") for a in browser.find_elements("css selector", f"{selector} a")]


def test_the_reference_has_every_public_name(site):
    public = {f"lockstep.{name}" for name in lockstep.__all__}
    for module in lockstep.collective, lockstep.layouts:
        public.remove(module.__name__)
        public.update(f"{module.__name__}.{name}" for name in module.__all__)
    page = (site / "docs/api.html").read_text()
    assert public - set(re.findall(r'id="(lockstep\.[\w.]+)"', page)) == set(), "add to docs/api.md"
    assert re.findall(r"lockstep\._[\w.]+", page) == []


def test_the_reference_shows_signatures(browser, url):
    browser.get(f"{url}docs/api.html")
    assert "max_tokens" in browser.find_element("id", "lockstep.PackedLoader").text
    assert browser.find_elements("id", "lockstep.PackedLoader.state_dict")
    assert not browser.find_elements("id", "lockstep.PackedTrainer.push_to_hub")


def test_the_home_page_leads_to_every_page(browser, url):
    browser.get(url)
    expected = [url + page for page in PAGES if page != "README.html"]
    assert sorted(links(browser, ".sidebar-tree")) == sorted(expected)


@pytest.mark.parametrize(
    ("query", "page"),
    [("stragglers", "waiting.html"), ("role_mesh", "api.html#lockstep.role_mesh")],
)
def test_search_finds_pages_and_names(browser, url, query, page):
    browser.get(url)
    browser.find_element("css selector", ".sidebar-search").send_keys(f"{query}\n")
    WebDriverWait(browser, 60).until(lambda _: f"{url}docs/{page}" in links(browser, "ul.search"))


def test_no_page_loads_from_another_host(browser, url):
    browser.get_log("performance")
    for page in [*PAGES, "search.html"]:
        browser.get(url + page)
    events = [json.loads(entry["message"])["message"] for entry in browser.get_log("performance")]
    sent = [e["params"]["request"] for e in events if e["method"] == "Network.requestWillBeSent"]
    assert len(sent) > len(PAGES)
    assert [r["url"] for r in sent if not r["url"].startswith((url, "data:"))] == []
