"""The dashboard and the report in Chromium, on a controller whose runs are made up."""

import math
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from hypothesis import given
from hypothesis import strategies as st
from playwright.sync_api import expect

from support.programs import value_in
from support.servers import TOKEN, pretend_to_train, running_controller, submit_rows
from tunefleet import Client, choice
from tunefleet.fleet.api import Api
from tunefleet.operations.report import write_report
from tunefleet_common.protocol import curves, login_tickets
from tunefleet_common.protocol import messages as m
from tunefleet_common.protocol.messages import Row, Sample
from tunefleet_controller.scheduler.events import Resume, Stop

expect.set_options(timeout=60_000)

HTML = "<img src=x onerror=alert(1)><b>&amp;"
CLOSING = f"</script><!--{HTML}"
COLOUR_AT = """([x, y], { plot } = charts[0]) =>
    [...plot.canvas.getContext("2d").getImageData(plot.toX(x), plot.toY(y), 1, 1).data].slice(0, 3)"""


@pytest.fixture(scope="module")
def api(tmp_path_factory, fields, model):
    def rows(run):
        (log := api.store.log_path(run, "1")).parent.mkdir(parents=True)
        log.write_text(CLOSING)
        samples = [Sample(step=1, prompt=CLOSING, prediction=HTML, reference=None)]
        return [
            Row(
                step=step,
                at=step,
                values={"loss": 9 if step == 777 else run.run / step, HTML: 1},
                samples=samples[step - 1 :],
            )
            for step in range(1, 3001)
        ]

    with running_controller(tmp_path_factory.mktemp("api"), fields) as api:
        submit_rows(api, model, HTML, args={"run_name": choice(HTML, "plain")}).raise_for_status()
        pretend_to_train(api, rows, worker=HTML)
        submit_rows(api, model, "waiting").raise_for_status()
        yield api


def log_in(page, api):
    page.goto(login_tickets.login_link(api.url, TOKEN))
    page.get_by_role("link", name=HTML).click()


@pytest.mark.parametrize("kind", ["dashboard", "report"])
def test_html_in_a_name_a_log_or_a_sample_stays_text_and_nothing_comes_from_elsewhere(api, page, tmp_path, kind):
    requested = []
    page.on("request", lambda request: requested.append(request.url))
    if kind == "report":
        page.goto(origin := Client(api.url, TOKEN).sweep(HTML).report(tmp_path / "report.html").as_uri())
        assert TOKEN not in (tmp_path / "report.html").read_text()
    else:
        origin = api.url
        log_in(page, api)
    expect(page.locator("#title h1")).to_contain_text(HTML)
    value_in(page, "timeline.content.bars.length")
    page.locator("#timeline canvas").hover(position={"x": 600, "y": 22})
    expect(page.locator("#timeline .tip")).to_contain_text(HTML)
    page.get_by_label("Metric").last.select_option(HTML)
    value_in(page, "charts[1].plot.content.lines[0].y[0] === 1")
    page.locator(".plot canvas").last.hover()
    expect(page.locator(".plot .tip").last).to_contain_text(HTML)
    page.get_by_role("cell", name=HTML).click()
    for tab, text in (("Configuration", HTML), ("Values", HTML), ("Log", CLOSING), ("Samples", CLOSING)):
        page.get_by_role("tab", name=tab).click()
        expect(page.get_by_role("tab", name=tab)).to_have_attribute("aria-selected", "true")
        expect(page.locator("#tab")).to_contain_text(text)
    assert page.locator("img").count() == 0
    assert page.get_by_role("button", name="Clone").count() == (3 if kind == "dashboard" else 0)
    assert [url for url in requested if not url.startswith(origin)] == []


def test_a_report_takes_one_request_however_many_runs_it_has(api, tmp_path):
    requests, reader = [], Api(api.url, TOKEN, local=True)
    reader._http.event_hooks = {"request": [requests.append]}
    assert '"run_name":"plain"' in write_report(reader, HTML, tmp_path / "report.html").read_text()
    assert len(requests) == 1


def test_a_long_curve_keeps_its_spike_and_shows_every_point_when_zoomed_in(api, page):
    log_in(page, api)
    curve = value_in(page, "charts[0].plot.content.lines[0]")
    assert (len(curve["x"]) <= 2002, curve["x"][-1], curve["y"][curve["x"].index(777)]) == (True, 3000, 9)
    assert page.evaluate(COLOUR_AT, [777, 8.5]) == [0x3B, 0x76, 0xF0]
    canvas = page.locator(".plot canvas").first
    canvas.drag_to(canvas, source_position={"x": 150, "y": 50}, target_position={"x": 200, "y": 50})
    steps = value_in(page, "charts[0].plot.content.lines.find((line) => line.x.length < 1000)?.x")
    assert steps == list(range(steps[0], steps[-1] + 1))
    canvas.dblclick()
    value_in(page, "charts[0].plot.content.lines[0].x.at(-1) === 3000")
    page.get_by_label("Filter the runs").press_sequentially("plain")
    value_in(page, "charts[0].plot.content.lines.map((line) => line.run).join() === '2'")


def test_the_page_asks_for_the_token_and_says_when_it_has_lost_the_controller(api, page):
    page.goto(f"{api.url}/#login=1.expired")
    expect(page.locator("#login")).to_contain_text("That link has expired")
    for token, shown in (("wrong", "not this fleet's token"), (TOKEN, "Submitted by owner")):
        page.get_by_label("Token").clear()
        page.get_by_label("Token").press_sequentially(token)  # Real keys, which a handler could swallow.
        page.get_by_role("button", name="Log in").click()
        expect(page.locator("main")).to_contain_text(shown)
    page.route("**/api/**", lambda route: route.abort())
    expect(page.locator("#lost")).to_be_visible()
    expect(page.locator("#lost")).to_contain_text("Lost the controller")
    page.unroute("**/api/**")
    expect(page.locator("#lost")).to_be_hidden()


def test_a_run_shows_its_throughput_and_its_error(api, page, model):
    info = m.WorkerInfo(id="w", name="w", host="h", device="CPU", session="s")
    submit_rows(api, model, "broken").raise_for_status()
    with api.controller.reading() as fleet:
        api.controller.apply([Stop(waiting := fleet.named("waiting").id), m.Heartbeat(worker=info, pid=1)])
        lease, speeds = fleet.workers["w"].lease.id, {"tokens_per_second": 1234.4, "tflops_per_second": 0.5}
        progress = m.Progress(lease=lease, step=1, total_steps=2, throughput=speeds | {"peak_memory": 3 << 30})
        failed = m.ChunkFailed(lease=lease, cause="exception", message=HTML)
        api.controller.apply([progress, failed, m.Left(worker="w"), Resume(waiting)])
    page.goto(f"{login_tickets.login_link(api.url, TOKEN)}&sweep=broken")
    expect(page.locator("tbody td")).to_contain_text(["failed", "1,234", "0.5", "3.0 GiB"])
    page.get_by_role("cell", name="failed").click()
    expect(page.locator("#run-notices .error")).to_have_text(HTML)


def test_it_follows_the_systems_theme_until_one_is_chosen(api, page):
    page.emulate_media(color_scheme="dark")
    log_in(page, api)
    expect(page.locator("html")).to_have_class("dark")
    page.get_by_label("Light or dark").click()
    page.reload()
    expect(page.locator("body")).to_have_css("background-color", "rgb(244, 245, 248)")


class EmptyPage(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.send_header("Content-Type", "text/html")
        self.end_headers()


def test_a_page_from_another_origin_cannot_steer(api, page):
    """It is on the same host, where a cookie would be sent whatever the port. Even the token does not help it."""
    log_in(page, api)
    with HTTPServer(("127.0.0.1", 0), EmptyPage) as other:
        threading.Thread(target=other.serve_forever, daemon=True).start()
        page.goto(f"http://127.0.0.1:{other.server_port}")
        other.shutdown()
    tries = """async ([url, token]) => {
        const stop = (options) => fetch(`${url}/api/v1/sweeps/waiting/stop`, {method: "POST", ...options});
        await stop({mode: "no-cors", credentials: "include"});
        const frame = Object.assign(document.body.appendChild(document.createElement("iframe")), {src: url});
        await new Promise((resolve) => (frame.onload = resolve));
        return stop({headers: {Authorization: `Bearer ${token}`}}).then(() => "sent", () => "blocked");
    }"""
    assert page.evaluate(tries, [api.url, TOKEN]) == "blocked"
    assert not page.frames[1].url.startswith(api.url)
    assert api.http.get("/sweeps/waiting").json()["state"] == "waiting"


@given(st.lists(st.tuples(st.integers(0, 60), st.none() | st.floats(-9, 9))), st.integers(4, 70))
def test_thinning_keeps_the_ends_the_extremes_and_each_steps_latest_value(logged, most):
    packed = curves.pack(Row(step=step, at=0, values={"loss": value}) for step, value in logged).get("loss", b"")
    curve, latest = curves.thinned(1, packed, most), dict(sorted(dict(logged).items()))
    kept = dict(zip(curve.steps, curve.values, strict=True))
    assert kept.items() <= latest.items()
    assert (curve.steps, len(kept) <= most + 3) == (sorted(kept), True)
    assert kept == latest or (len(latest) > most and {min(latest), max(latest)} <= kept.keys())
    if None in latest.values():
        assert None in kept.values()
    else:
        assert max(kept.values(), default=math.inf) == max(latest.values(), default=math.inf)
