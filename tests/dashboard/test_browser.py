"""A real fleet's pages in Chromium: the dashboard, Flower and MLflow."""

import re

import httpx2
from playwright.sync_api import expect

from support.fleets import wait_until
from support.played import type_into
from support.programs import value_in
from tunefleet import choice

expect.set_options(timeout=60_000)

LAST_LOSS_STEP = "document.querySelectorAll('.plot')[1].plot.content.lines[0]?.x.at(-1)"


def test_a_curve_grows_and_runs_are_stopped_cloned_resumed_and_deleted(fleet, spec, page):
    spec["args"] |= {"max_steps": 100_000, "learning_rate": choice(1e-3, 1e-2)}
    sweep = fleet.submit(spec | {"name": "growing", "chunks": 2000})
    page.goto(fleet.addresses["Dashboard"])
    page.get_by_role("link", name="growing").click()
    assert "login" not in page.url
    step = value_in(page, LAST_LOSS_STEP)
    value_in(page, f"{LAST_LOSS_STEP} > {step}")
    value_in(page, "timeline.content.bars.length")
    expect(page.locator("#workers")).to_contain_text("growing, run")

    first, second, third = (page.locator(f"tr[data-run='{run}']") for run in (1, 2, 3))
    first.get_by_role("button", name="Stop").click()
    expect(first).to_contain_text("stopped")
    assert sweep.runs[1].state == "stopped"

    second.get_by_role("button", name="Clone").click()
    form = page.locator("dialog")
    type_into(form.get_by_label("args.learning_rate"), "fast")
    form.get_by_role("button", name="Clone").click()
    expect(form).to_contain_text("args.learning_rate: expected a number")
    type_into(form.get_by_label("args.learning_rate"), "3e-4")
    form.get_by_role("button", name="Set another key").click()
    page.keyboard.type("args.weight_decay")
    type_into(form.get_by_label("Value", exact=True), ".5")
    form.locator("[value=state]").check()
    form.get_by_role("button", name="Clone").click()
    expect(third).to_contain_text("clone of 2")
    assert sweep.runs[3].params == {"args.learning_rate": 3e-4, "args.weight_decay": 0.5}

    page.get_by_role("button", name="Stop all").click()
    expect(page.locator("#title")).to_contain_text("stopped")
    page.get_by_role("button", name="learning_rate").click()
    expect(page.locator("tbody td:nth-child(3)")).to_have_text(
        [re.compile(rf"^{run}(best|(leads)?(tied)?)$") for run in (r"3 \(state clone of 2\)", "1", "2")]
    )
    first.click()
    page.get_by_role("tab", name="Log").click()
    expect(page.locator("#tab")).to_contain_text("'loss'")
    page.locator("#details").get_by_role("button", name="Resume").click()
    wait_until(lambda: sweep.runs[1].state == "running")
    page.locator("#sweep-actions").get_by_role("button", name="Delete").click()
    form.get_by_role("button", name="Delete").click()
    expect(page.get_by_role("link", name="growing")).to_have_count(0)
    assert "growing" not in [each["name"] for each in fleet.status()["sweeps"]]


def test_flower_shows_each_worker_and_task_behind_a_login_and_changes_nothing(fleet, spec, browser):
    def crash(model, tokenizer):
        raise ValueError("<i>It broke.")

    url, token = fleet.addresses["Flower"], (fleet.home / "token").read_text()
    fleet.train(spec | {"name": "<i>in flower", "chunks": 2})
    fleet.train(spec | {"name": "crashing", "trainer_kwargs": crash})
    with httpx2.Client(base_url=url, trust_env=False, timeout=60, transport=httpx2.HTTPTransport(retries=8)) as http:
        assert [http.get(path).status_code for path in ("/", "/api/tasks", "/metrics")] == [401, 401, 404]
        worker = next(iter(wait_until(lambda: http.get("/api/workers?refresh=1", auth=("tunefleet", token)).json())))
        assert http.post(f"/api/worker/shutdown/{worker}", auth=("tunefleet", token)).status_code == 403
    assert not any(token in " ".join(process.cmdline()) for process in fleet.processes())
    with browser.new_context(http_credentials={"username": "tunefleet", "password": token}) as context:
        page = context.new_page()
        page.goto(url)
        for slot in ("cpu0@", "cpu1@"):
            expect(page.get_by_role("row").filter(has_text=slot)).to_contain_text("Online")
        page.goto(f"{url}/tasks")
        sound = page.get_by_role("row").filter(has_text="sweep <i>in flower, run 1, chunk 2 of 2")
        expect(sound).to_contain_text("SUCCESS")
        crashed = page.get_by_role("row").filter(has_text="sweep crashing, run 1")
        expect(crashed).to_contain_text("FAILURE")
        crashed.locator("a[href*='/task/']").click()
        expect(page.locator("body")).to_contain_text("<i>It broke.")


def test_mlflows_link_leads_to_a_sweeps_runs_and_their_curves(fleet, spec, page):
    name, api = fleet.train(spec | {"trackers": ["mlflow"]})["name"], f"{fleet.addresses['MLflow']}/api/2.0/mlflow"

    def finished_run():
        try:
            found = httpx2.get(f"{api}/experiments/get-by-name", params={"experiment_name": name}, trust_env=False)
            query = {"experiment_ids": [found.json()["experiment"]["experiment_id"]], "filter": "status = 'FINISHED'"}
            return httpx2.post(f"{api}/runs/search", json=query, trust_env=False).json()["runs"][0]["info"]
        except (httpx2.TransportError, KeyError):
            return None

    run = wait_until(finished_run)
    page.goto(fleet.addresses["MLflow"])
    page.get_by_role("link", name=name).click()
    expect(page.get_by_role("link", name=run["run_name"], exact=True)).to_be_visible()
    page.goto(f"{fleet.addresses['MLflow']}/#/experiments/{run['experiment_id']}/runs/{run['run_id']}/model-metrics")
    page.get_by_placeholder("Search metric charts").fill("eval_loss")
    expect(page.get_by_role("heading", name="eval_loss", exact=True)).to_be_attached()
    expect(page.locator(".scatterlayer .js-line").first).to_have_attribute("d", re.compile("M.*L"))
