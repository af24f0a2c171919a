"""Opens the pages of ``--report`` in Chromium."""

import json
import subprocess

import numpy as np
import pytest

from chromium import open_chromium
from lockstep._planner.binary import find_binary

HOSTILE = [
    "</title></svg><script>document.title='ran'</script>",
    "\"><img src=missing.png onerror='document.title=1'>",
    "{{.}} &amp; <!-- \u202e é",
]
LLAMA = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "torch_dtype": "bfloat16",
}


@pytest.fixture(scope="module")
def browser():
    with open_chromium() as chrome:
        yield chrome


def load(browser, path):
    """Open a file, and return what else it asked for and what the console complained of."""
    browser.get_log("performance")
    browser.get(path.as_uri())
    events = [json.loads(entry["message"])["message"] for entry in browser.get_log("performance")]
    sent = [e["params"] for e in events if e["method"] == "Network.requestWillBeSent"]
    urls = {s["request"]["url"] for s in sent if s["documentURL"] == path.as_uri()}
    return urls - {path.as_uri()}, browser.get_log("browser")


@pytest.fixture
def report(browser, tmp_path):
    """Return a function that plans some data, opens and vets the page, and gives the summary."""

    def open_report(command, name, data, *flags):
        text = data if isinstance(data, str) else json.dumps(data)
        (tmp_path / name).write_text(text)
        args = [find_binary(), command, name, *flags, "--json", "--report", "page.html"]
        done = subprocess.run(args, cwd=tmp_path, check=True, stdout=subprocess.PIPE)
        page = tmp_path / "page.html"
        assert page.stat().st_size < 2_000_000
        assert load(browser, page) == (set(), [])
        assert texts(browser, "script, img, iframe, link, a, [onerror]") == []
        assert browser.title == f"lockstep {command}: {name}"
        assert browser.execute_script("return document.body.scrollWidth <= innerWidth")
        return json.loads(done.stdout)

    return open_report


def select(browser, selector, expression):
    script = f"return [...document.querySelectorAll(arguments[0])].map(e => {expression})"
    return browser.execute_script(script, selector)


def texts(browser, selector):
    return select(browser, selector, "e.textContent")


def widths(browser, selector):
    return np.array(select(browser, selector, "e.getBoundingClientRect().width"))


def lines(lengths):
    return "\n".join(map(str, lengths.tolist()))


def test_a_request_would_be_noticed(browser, tmp_path):
    (tmp_path / "page.html").write_text("<img src=missing.png>")
    requests, complaints = load(browser, tmp_path / "page.html")
    assert requests == {(tmp_path / "missing.png").as_uri()}
    assert complaints


def test_pack(browser, report):
    lengths = np.random.default_rng(0).lognormal(8.5, 1, 600).clip(1, 65536).astype(int)
    summary = report("pack", "<b>&.txt", lines(lengths), "--ranks=4", "--max-tokens=65536")
    bound, plan, unbalanced, _ = widths(browser, ".comparison:first-child i")
    assert bound / plan == pytest.approx(summary["busy"], rel=0.01)
    assert unbalanced / plan == pytest.approx(summary["gain_over_unbalanced"], rel=0.01)

    def idle_share(figure):
        idle = widths(browser, f"figure:nth-child({figure}) path.waste").sum()
        return idle / (idle + widths(browser, f"figure:nth-child({figure}) path.main").sum())

    assert texts(browser, "figure h2")[:2] == ["Before balancing", "After balancing"]
    assert idle_share(1) == pytest.approx(1 - bound / unbalanced, abs=0.05)
    assert idle_share(2) == pytest.approx(1 - summary["busy"], abs=0.02)
    assert sum(int(note.split()[-2]) for note in texts(browser, ".probe title")) == len(lengths)


def test_schedule(browser, report):
    sender, *receivers = HOSTILE
    tasks = [
        {"id": name, "actors": [sender, name], "cost": cost}
        for name, cost in zip(receivers, (1, 3), strict=True)
    ]
    tasks[0][HOSTILE[1]] = "ignored"
    report("schedule", "tasks.json", {"tasks": tasks})
    assert sorted(texts(browser, ".rows bdi")) == sorted(HOSTILE)
    assert texts(browser, ".rows .marked") == [sender, "100.0%"]
    assert {note.split(": starts")[0] for note in texts(browser, "path title")} == set(receivers)
    shares = widths(browser, "path.marked") / widths(browser, "svg")
    assert shares == pytest.approx([0.25, 0.75], abs=0.005)
    assert "<img" in texts(browser, ".warning")[0]


def test_reshard(browser, report):
    summary = report("reshard", "config.json", LLAMA, "--from=fsdp=64", "--to=tp=8,replicas=8")
    assert texts(browser, "figure h2") == ["What each rank sends", "What each rank receives"]
    assert set(texts(browser, ".marked bdi")) == {f"rank {summary['busiest_rank']}"}
    bound, plan, broadcast = widths(browser, ".comparison:first-child i")
    assert bound / plan == pytest.approx(summary["lower_bound_ns"] / summary["makespan_ns"], 0.02)
    assert broadcast / plan == pytest.approx(summary["broadcast_ns"] / summary["makespan_ns"], 0.02)


def test_offload(browser, report):
    trace = {"tensors": dict.fromkeys(HOSTILE, 100), "steps": [[name] for name in HOSTILE]}
    summary = report("offload", "trace.json", trace, "--budget=200", "--prefetch=0")
    named = texts(browser, "figure:first-child path title")
    assert set(named) == {f"{name}: 100 bytes" for name in HOSTILE}
    loads = texts(browser, "figure:last-of-type .probe title")
    assert sum(int(note.split()[2]) for note in loads) == summary["loaded_bytes"] > 0


def test_dark_and_narrow(browser, report):
    def page_brightness():
        color = select(browser, "body", "getComputedStyle(e).backgroundColor")[0]
        return int(color.removeprefix("rgb(").split(",")[0])

    data = {"tasks": [{"id": "a", "actors": ["x" * 5000, "y"]}]}
    report("schedule", "tasks.json", data)
    assert page_brightness() > 200
    dark = {"features": [{"name": "prefers-color-scheme", "value": "dark"}]}
    phone = {"width": 380, "height": 800, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setEmulatedMedia", dark)
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", phone)
    try:
        report("schedule", "tasks.json", data)
        assert page_brightness() < 50
        assert widths(browser, "svg") > 150
    finally:
        browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {})
        browser.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})


def test_a_million_steps_of_pack(browser, report):
    lengths = np.random.default_rng(0).integers(51, 100, 2_000_000)
    summary = report("pack", "lengths.txt", lines(lengths), "--ranks=2", "--max-tokens=100")
    assert summary["steps"] == 1_000_000
    assert len(texts(browser, "figure")) == 5


def test_a_million_steps_of_offload(browser, report):
    trace = {"tensors": {"a": 1, "b": 1, "c": 1}, "steps": [["a"]] * 999_000 + [["b"], ["c"]] * 500}
    report("offload", "trace.json", trace, "--budget=1", "--prefetch=0")
    assert "mean of about 1042" in texts(browser, "figure p")[-1]


def test_many_tasks_on_many_actors(browser, report):
    pairs = np.random.default_rng(0).integers(0, 1000, (50_000, 2)).tolist()
    tasks = [{"id": t, "actors": [f"s{s}", f"r{r}"]} for t, (s, r) in enumerate(pairs)]
    summary = report("schedule", "tasks.json", {"tasks": tasks}, "--effort=1")
    assert texts(browser, ".marked bdi") == [summary["bottleneck"]]
