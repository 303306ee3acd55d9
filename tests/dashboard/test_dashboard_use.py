"""The dashboard as people use it: with real keys and a real pointer, on a laptop's screen, while runs change."""

import re

import pytest
from playwright.sync_api import expect

from support.fleets import wait_until
from support.played import PlayedSweep, button, centre, clear, expect_listed, row, type_into
from support.programs import value_in
from support.servers import SHA256, TOKEN, running_controller
from tunefleet import Client, choice
from tunefleet_common.protocol import messages as m
from tunefleet_controller.scheduler.events import Delete, Renamed

expect.set_options(timeout=60_000)

SCORED = {"data": {split: {"upload": SHA256, "name": "rows"} for split in ("train", "eval")}}
PIXEL_AT = """([x, y], { plot } = charts[1], { left, top } = plot.canvas.getBoundingClientRect()) =>
    [left + plot.toX(x), top + plot.toY(y)]"""


@pytest.fixture(scope="module")
def api(tmp_path_factory, fields):
    with running_controller(tmp_path_factory.mktemp("api"), fields, lease_seconds=3600) as api:
        yield api


@pytest.fixture
def page(page):
    page.set_viewport_size({"width": 1280, "height": 800})
    return page


@pytest.fixture
def play(api, model):
    """Submits a sweep. By default it has three runs, and is ranked by `eval_loss`."""
    clear(api)
    return lambda **spec: PlayedSweep(api, model, **SCORED | {"args": {"seed": choice(1, 2, 3)}} | spec)


@pytest.fixture(params=["dashboard", "report"])
def show(request, api, page, tmp_path):
    def show(sweep):
        if request.param == "dashboard":
            sweep.open_in(page)
        else:
            page.goto(Client(api.url, TOKEN).sweep(sweep.name).report(tmp_path / "report.html").as_uri())

    return show


def tab_to(page, target, key="Tab"):
    expect(target).to_be_visible()
    for _ in range(40):
        if target.evaluate("(node) => node === document.activeElement"):
            return
        page.keyboard.press(key)
    pytest.fail(f"{key} does not reach {target}")


def test_the_keyboard_alone_logs_in_sorts_stops_and_clones(api, play, page):
    sweep, keys = play(), page.keyboard
    page.goto(api.url)
    expect(page.get_by_label("Token")).to_be_focused()
    keys.type(f"{TOKEN}\n")

    tab_to(page, button(page, "seed"))
    for _ in range(2):
        keys.press("Enter")
    expect_listed(page, [3, 2, 1])
    expect(button(page, "seed ↓")).to_be_focused()

    tab_to(page, row(page, 3))
    keys.press("ArrowDown")
    tab_to(page, button(row(page, 2), "Stop"))
    keys.press("Enter")
    expect(row(page, 2)).to_contain_text("stopped")
    expect(button(row(page, 2), "Stop")).to_be_focused()
    keys.press("Enter")

    tab_to(page, button(row(page, 2), "Clone"))
    keys.press("Enter")
    expect(page.get_by_label("args.seed")).to_be_focused()
    keys.type("7\n")
    expect(row(page, 4)).to_contain_text("clone of 2")
    expect(button(row(page, 2), "Clone")).to_be_focused()
    assert sweep.states == ["waiting", "stopped", "waiting", "waiting"]
    assert sweep.config(4)["args"] == {"seed": 7}


def test_the_keyboard_alone_filters_opens_a_run_and_copies(play, page, show):
    sweep, keys = play(), page.keyboard
    sweep.log(2, loss={1: 1.25})
    show(sweep)
    tab_to(page, page.get_by_label("Filter the runs"))
    keys.type("seed=2")
    expect_listed(page, [2])
    for key in ("Control+A", "Control+C", "End", "Space", "Control+V"):
        keys.press(key)
    expect(page.get_by_label("Filter the runs")).to_have_value("seed=2 seed=2")

    tab_to(page, row(page, 2))
    keys.press("Enter")
    expect(page.locator("#details")).to_be_focused()
    tab_to(page, page.get_by_role("tab", name="Configuration"))
    keys.press("ArrowRight")
    expect(page.locator("#tab")).to_contain_text("1.2500")
    expect(page.get_by_role("tab", name="Values")).to_be_focused()
    keys.press("Escape")
    expect(page.locator("#details")).to_be_hidden()
    expect(row(page, 2)).to_be_focused()


def test_a_selection_in_the_log_outlasts_new_lines(api, play, page):
    sweep = play()
    sweep.log(1, loss={1: 1})
    (log := api.store.log_path(m.RunKey(sweep.id, 1), "1")).parent.mkdir(parents=True)
    log.write_text("first\n")
    sweep.open_in(page)
    row(page, 1).get_by_text("running").click()
    page.get_by_role("tab", name="Log").click()
    page.locator("#tab pre").dblclick(position={"x": 10, "y": 8})
    log.write_text("first\nsecond\n")
    for step in (2, 3):  # The page shows the second only after it has been through the whole of the first.
        sweep.log(1, loss={step: 1})
        expect(row(page, 1)).to_contain_text(f"{step}/100")
    assert page.evaluate("String(getSelection())") == "first"
    page.locator("#run-label").click()
    expect(page.locator("#tab")).to_contain_text("second")


def test_no_row_moves_under_the_pointer(api, play, page):
    """Meanwhile the order is reversed, a run above is deleted, and a notice comes up above the table."""
    sweep = play(args={"seed": choice(1, 2, 3, 4)})
    for run in (1, 2, 3, 4):
        sweep.log(run, eval_loss={1: run})
    sweep.open_in(page)
    button(row(page, 2), "Stop").hover()
    aim = centre(button(row(page, 2), "Stop"))
    sweep.log(3, eval_loss={2: 0.5})
    sweep.report(4, m.Progress, step=1, total_steps=100, warnings=["Something new."])
    api.controller.apply([Delete(sweep.id, [1])])
    expect(page.locator("#figures")).to_contain_text(re.compile("Runs3"))
    page.mouse.click(*aim)
    wait_until(lambda: "stopped" in sweep.states)
    assert [run.id for run in sweep.runs if run.state == "stopped"] == [2]
    expect(page.locator("#shown")).to_contain_text("keep their places")
    page.mouse.move(0, 0)
    expect_listed(page, [3, 2, 4])
    expect(page.get_by_text("Something new.")).to_be_in_viewport()


@pytest.mark.parametrize(("place", "name"), [("tr[data-run='1']", "Stop"), ("#sweep-actions", "Stop all")])
@pytest.mark.parametrize("second_count", [1, 2], ids=["two clicks", "a double click"])
def test_a_second_click_on_stop_resumes_nothing(play, page, place, name, second_count):
    sweep, posted = play(), []
    sweep.open_in(page)
    page.on("request", lambda request: request.method == "POST" and posted.append(request.url.rpartition("/")[2]))
    button(page.locator(place), name).click()
    expect(row(page, 1)).to_contain_text("stopped")
    page.mouse.down(click_count=second_count)
    page.mouse.up(click_count=second_count)
    button(row(page, 3), "Clone").click()  # Any request of the second click has been sent before this form is up.
    expect(page.locator("dialog")).to_be_visible()
    assert (posted, sweep.states[0]) == (["stop"], "stopped")


def test_stop_and_clone_are_on_a_laptops_screen_however_wide_the_table_is(play, page):
    names = ("learning_rate", "weight_decay", "warmup_steps", "max_grad_norm", "adam_epsilon", "adam_beta1")
    play(args={}, configs=[{"args": dict.fromkeys(names, value)} for value in (0.125, 0.25)]).open_in(page)
    for name in ("Stop", "Clone"):
        expect(button(row(page, 1), name)).to_be_in_viewport(ratio=1)
    row(page, 1).press("Enter")
    expect(page.locator("#details")).to_be_visible()
    button(page, "memory").focus()  # This scrolls the table to its far end.
    for part in (row(page, 1).get_by_role("cell").nth(2), button(row(page, 1), "Stop"), button(row(page, 1), "Clone")):
        expect(part).to_be_in_viewport(ratio=0.9)
    tab_to(page, button(row(page, 1), "Stop"))
    assert page.locator("#sweep .scrolls").evaluate("(node) => node.scrollLeft") == 0, "The run's state is out of view."


def test_resume_all_undoes_only_stop_all(play, page):
    sweep = play()
    sweep.open_in(page)
    button(row(page, 2), "Stop").click()
    expect(row(page, 2)).to_contain_text("stopped")
    expect(button(page, "Resume all")).to_be_disabled()
    button(page, "Stop all").click()
    button(page, "Resume all").click()
    wait_until(lambda: "waiting" in sweep.states)
    assert sweep.states == ["waiting", "stopped", "waiting"]


@pytest.mark.parametrize("last_loss", [0, None, 1e30])
def test_a_diverged_run_shows_no_loss_and_leaves_the_scale_to_the_others(play, page, show, last_loss):
    sweep = play()
    sweep.log(1, loss={1: 6, 2: 4, 3: 2})
    sweep.log(2, loss={1: 6, 2: 50, 3: last_loss})
    sweep.report(2, m.ChunkFailed, cause="diverged", message="its loss was not finite at step 3")
    sweep.log(3, loss={1: 6, 2: 900, 3: 800})  # It has blown up too, but stays finite.
    show(sweep)
    assert value_in(page, "charts[0].plot.content.lines[1]?.y") == [6, 50, last_loss or None]
    share = page.evaluate("(({ plot }) => (plot.toY(2) - plot.toY(6)) / (plot.box.bottom - plot.box.top))(charts[0])")
    assert share > 0.8
    expect(page.locator(".off-chart").first).to_have_text("Off the chart: run 2, run 3")
    column = page.locator("th").all_inner_texts().index("loss")
    expect(row(page, 2).locator("td").nth(column)).to_have_text("\N{EN DASH}")
    row(page, 2).get_by_text("diverged").click()
    page.get_by_role("tab", name="Values").click()
    expect(page.locator("#tab")).to_have_text("loss\N{EN DASH}")


def test_the_filter_compares_whole_values_and_ends_with_its_sweep(play, page):
    play(name="other")
    runs = [(2, 1e-3, "adamw_torch", ["q_proj"]), (20, 1.23456e-4, "adamw_torch_fused", ["q_proj", "v_proj"])]
    configs = [
        {
            "lora": {"r": r, "lora_alpha": 22 - r, "target_modules": names},
            "args": {"learning_rate": rate, "optim": optim},
        }
        for r, rate, optim, names in runs
    ]
    play(args={}, configs=configs).open_in(page)
    for text, listed in {
        "r=2": [1],
        "R = 20": [2],
        "learning_rate=0.001": [1],
        "learning_rate=1.235e-4": [2],
        "args.learning_rate=1e-3 waiting": [1],
        "target_modules=q_proj, v_proj": [2],
        "optim=adamw_torch": [1],
        "fused": [2],
        "r=2, lora_alpha=20": [1],
        "r=": [1, 2],
        "run=2": [2],
        "rank=2": [],
    }.items():
        type_into(page.get_by_label("Filter the runs"), text)
        page.evaluate("update()")  # What is listed now is not left over from a part of the text.
        expect_listed(page, listed)
    expect(page.locator("#shown")).to_contain_text(re.compile("keys are: run, state, .*lora_alpha"))
    page.get_by_role("link", name="other").click()
    expect_listed(page, [1, 2, 3])
    expect(page.get_by_label("Filter the runs")).to_have_value("")


def test_the_clone_form_reads_values_as_their_fields_take_them_and_confirms(play, page):
    sweep = play(args={"learning_rate": 0.001, "run_name": "a"}, lora={"target_modules": "all-linear"})
    sweep.open_in(page)
    form = page.locator("dialog")
    button(row(page, 1), "Clone").click()
    type_into(form.get_by_label("args.learning_rate"), "\n")
    expect(form.get_by_role("alert")).to_have_text(
        "args.learning_rate is empty. Give it a value. The parent has 0.001."
    )
    page.keyboard.press("Escape")

    cases = [
        ("lora.target_modules", "q_proj, v_proj", ["q_proj", "v_proj"]),
        ("lora.target_modules", "q_proj", ["q_proj"]),
        ("lora.target_modules", "['q_proj', 'k_proj']", ["q_proj", "k_proj"]),
        ("lora.target_modules", ".*[qv]{1,2}_proj", ".*[qv]{1,2}_proj"),
        ("args.run_name", "12", "12"),
    ]
    for clone, (key, text, value) in enumerate(cases, 2):
        button(row(page, 1), "Clone").click()
        type_into(form.get_by_label(key), f"{text}\n")
        block, name = key.split(".")
        expect(page.get_by_role("status")).to_contain_text(f"Run {clone} is a clone of 1, with {name}=")
        assert sweep.config(clone)[block][name] == value
    confirmation = page.get_by_role("status").bounding_box()
    assert confirmation["x"] + confirmation["width"] < row(page, 1).bounding_box()["x"], "It hides the runs' ids."
    page.get_by_role("status").get_by_role("link").click()
    expect(page.locator("#run-title")).to_contain_text("Run 6")


def test_a_request_whose_answer_was_lost_is_carried_out_once(play, page):
    def lose_the_answer(route):
        route.fetch()
        route.abort()

    sweep, form = play(args={"seed": 1}), page.locator("dialog")
    sweep.open_in(page)
    page.route("**/clone", lose_the_answer, times=1)
    button(row(page, 1), "Clone").click()
    button(form, "Clone").click()
    expect(form).to_contain_text("does not answer")
    button(form, "Clone").click()
    expect(form).to_be_hidden()
    assert len(sweep.runs) == 2

    page.route("**/stop", lose_the_answer, times=1)
    button(row(page, 1), "Stop").click()
    expect(form).to_contain_text("Cannot stop")
    sweep.api.http.post("/sweeps/played/resume").raise_for_status()  # Somebody else undoes it.
    button(form, "Try again").click()
    expect(form).to_be_hidden()
    assert sweep.states == ["waiting", "waiting"]
    button(row(page, 1), "Stop").click()
    wait_until(lambda: sweep.states == ["stopped", "waiting"])


def test_an_open_page_stays_with_its_sweep_when_another_takes_the_name(api, play, page):
    old = play()
    old.open_in(page)
    button(page, "Delete").click()
    expect(page.locator("dialog")).to_contain_text("belongs to owner")
    api.controller.apply([Renamed(old.id, "played.1")])  # As `submit --replace` does.
    new = play()
    expect(page.locator("#title h1")).to_contain_text("played.1")
    button(page.locator("dialog"), "Delete").click()
    expect(page.get_by_role("link", name="played.1")).to_have_count(0)
    assert [each.id for each in api.views.fleet().sweeps] == [new.id]

    expect(page).to_have_url(re.compile(f"id={new.id}"))
    api.controller.apply([Delete(new.id)])
    play(args={"seed": 1})
    page.get_by_role("link", name="Open the new sweep of that name").click()
    expect_listed(page, [1])


def test_a_curve_answers_the_pointer_between_its_points(play, page):
    sweep = play()
    sweep.log(1, loss={1: 6, 101: 2})
    sweep.log(2, loss={1: 6, 101: 6})
    sweep.open_in(page)
    value_in(page, "charts[1].plot.content.lines[1]?.x.length")
    page.mouse.move(*page.evaluate(PIXEL_AT, [61, 3.6]))
    expect(page.locator(".plot .tip").last).to_have_text("Run 1 seed=1 2 at step 101")
    page.mouse.click(*page.evaluate(PIXEL_AT, [41, 6]))
    expect(page.locator("#run-title")).to_contain_text("Run 2")


def test_the_tabs_say_why_they_are_empty(play, page, show):
    sweep = play(
        args={},
        configs=[{"args": {"seed": seed}, "metrics": {"function": {"call": "pkg.mod:score"}}} for seed in (1, 2)]
        + [{}],
    )
    sweep.report(1, m.ChunkFailed, cause="exception", message="It broke.")
    show(sweep)
    for run, tab, reason in (
        (1, "Log", "printed nothing"),
        (1, "Samples", "ended before it generated any"),
        (2, "Samples", "come with the run's next evaluation"),
        (3, "Samples", "when its spec has metrics"),
    ):
        row(page, run).press("Enter")
        page.get_by_role("tab", name=tab).click()
        expect(page.locator("#tab")).to_contain_text(reason)


def test_the_leader_is_named_beside_the_best_run(play, page, show):
    sweep = play()
    sweep.log(1, eval_loss={100: 6.74})
    sweep.log(2, eval_loss={50: 3.15})
    sweep.report(1, m.ChunkDone, model="nowhere")
    show(sweep)
    expect(page.locator("#figures")).to_contain_text("run 2 leads with 3.1500")
    expect(page.locator("#notices")).to_contain_text("Run 2 leads with eval_loss 3.15, but is running at step 50")
    expect(page.locator("tbody .tag")).to_have_text(["best", "leads"])


def test_a_score_from_an_earlier_step_says_so(play, page, show):
    sweep = play()
    sweep.log(1, eval_loss={60: 1.5}, loss={71: 1})
    show(sweep)
    expect(page.locator("#figures")).to_contain_text("run 1 at step 60")
    column = page.locator("th").all_inner_texts().index("at step")
    expect(row(page, 1).locator("td").nth(column)).to_have_text("60")
    row(page, 1).press("Enter")
    page.get_by_role("tab", name="Values").click()
    expect(page.locator("#tab")).to_contain_text("measured at step 60")


def test_a_groups_chunk_is_on_each_members_lane_and_a_devices_slots_stay_together(api, play, page, show):
    sweep = play()
    names = ["here.gpu10-slot0", "here.gpu2-slot0", "here.gpu2-slot1"]
    for run, group in ((1, names[:2]), (2, [])):
        worker = group[0] if group else names[2]
        span = m.ChunkSpan(worker=worker, group=group, from_step=0, to_step=5, first_step_at=0, last_step_at=60)
        sweep.report(run, m.ChunkDone, span=span)
    show(sweep)
    value_in(page, "timeline.content.bars.length === 3")
    assert page.evaluate("timeline.content.lanes") == [names[1], names[2], names[0]]
    page.locator("#timeline").scroll_into_view_if_needed()
    for lane, tip in enumerate((f"as rank 1 of 2, with {names[0]}", f"Run 2 on {names[2]}", "as rank 0 of 2")):
        page.mouse.move(*page.evaluate(PIXEL_AT.replace("charts[1]", "{ plot: timeline }"), [0.5, lane]))
        expect(page.locator("#timeline .tip")).to_contain_text(tip)


def test_the_list_of_all_sweeps_is_filtered_and_sorted_and_leads_to_a_sweep(play, page):
    first = play(name="<b>first", tags=["pilot", "<i>"])
    second = play(name="second", tags=["pilot"], priority="low")
    first.log(1, eval_loss={10: 1.25})
    second.open_in(page)
    page.get_by_role("link", name="All sweeps").click()
    rows = page.locator("#list-table tbody tr")
    expect(rows).to_have_text(
        [re.compile("^secondpilotowner.*low priority"), re.compile("^<b>firstpilot<i>owner.*1.2500 eval_loss.*KiB")]
    )
    expect(page.locator("#sweep")).to_be_hidden()
    button(page, "Sweep").click()
    expect(rows.first).to_contain_text(first.name)
    page.locator("#list-tag").focus()
    page.keyboard.press("ArrowDown")
    expect(rows).to_have_count(1)
    expect(page.locator("#list-total")).to_contain_text("1 of 2, with")
    page.locator("#list-since").focus()
    page.keyboard.press("ArrowDown")
    page.reload()
    expect(page.locator("#list-total")).to_contain_text("1 of 2, with")
    expect(page.locator("#list-tag")).to_have_value("<i>")
    expect(page.locator("#list-since")).to_have_value("1")
    rows.get_by_role("link").click()
    expect(page.locator("#title")).to_contain_text("pilot<i>")
    expect(page.locator("#listing")).to_be_hidden()
    page.get_by_role("link", name="All sweeps").click()
    expect(rows).to_have_count(2)


def test_the_sidebar_and_the_list_say_how_many_runs_of_a_finished_sweep_have_failed(play, api, page):
    sweep = play(args={"seed": choice(1, 2)})
    sweep.report(1, m.ChunkFailed, cause="exception", message="It broke.")
    sweep.report(2, m.ChunkFailed, cause="diverged", message="its loss was not finite at step 3")
    sweep.open_in(page)
    page.get_by_role("link", name="All sweeps").click()
    marks = page.locator("#sweeps .state, #list-table .state")
    expect(marks).to_have_text(["1 failed", "1 failed"])
    api.controller.apply([Delete(sweep.id, [2])])
    expect(marks).to_have_text(["failed", "failed"])


def test_the_priority_is_changed_with_the_keys_and_a_sweep_says_what_it_waits_behind(play, api, page):
    first, second = play(name="first"), play(name="second")
    first.log(1, loss={1: 1.0})
    second.open_in(page)
    page.get_by_label("Priority").focus()
    page.keyboard.press("ArrowDown")
    expect(page.locator("#notices")).to_contain_text("It waits behind first (owner, normal priority).")
    expect(page.get_by_label("Priority")).to_have_value("low")
    api.http.post("/sweeps/second/priority", json={"priority": "high"}).raise_for_status()
    expect(page.get_by_label("Priority")).to_have_value("high")
    expect(page.locator("#notices")).to_be_empty()
