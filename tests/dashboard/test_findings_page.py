"""What the page says about who won and why: in reports of made-up views, and on a controller whose runs are played."""

import itertools
import subprocess

import pytest
from playwright.sync_api import expect

from support.made_up_views import made_up_predictions, made_up_run, made_up_sweep, write_made_up_report
from support.played import PlayedSweep, button, clear, expect_listed, row, type_into
from support.programs import value_in
from support.servers import SHA256, TOKEN, keep, pretend_to_train, running_controller
from tunefleet import Client, choice
from tunefleet_common.protocol import messages as m
from tunefleet_common.protocol.evaluations import EvaluatedRun, EvaluationView

expect.set_options(timeout=60_000)

HTML = "</script><img src=x onerror=alert(1)>&amp;"
MINUS, DASH = "\N{MINUS SIGN}", "\N{EN DASH}"
SCORED = {split: {"upload": SHA256, "name": "rows"} for split in ("train", "eval")}
PIXEL_OF = """([key, run], plot = scatters.get(key), { left, top } = plot.canvas.getBoundingClientRect()) => {
    const [x, y] = plot.pixelOf(plot.content.lines.find((point) => point.run === run));
    return [left + x, top + y];
}"""


@pytest.fixture
def report(page, tmp_path):
    def show(runs, predictions=None, **more):
        page.goto(write_made_up_report(tmp_path / "report.html", made_up_sweep(runs, **more), predictions))
        expect(page.locator("#title h1")).to_be_visible()

    return show


@pytest.fixture(scope="module")
def api(tmp_path_factory, fields):
    with running_controller(tmp_path_factory.mktemp("api"), fields, lease_seconds=3600) as api:
        yield api


def column(page, title):
    place = page.locator("#ranking th").all_inner_texts().index(title)
    return page.locator(f"#ranking td:nth-child({place + 1})")


def test_the_finding_and_the_ranking_show_ties_intervals_and_seeds(page, report):
    judged = {1: (True, 0, (0, 0)), 3: (True, 0.25, (-0.5, 1)), 5: (False, 2, (1.5, 2.5))}
    runs = []
    for id, configuration, score in (1, 1, 1), (2, 1, 2), (3, 3, 0.5), (4, 3, 3), (5, 5, 3.5):
        tie = dict(zip(("tied", "difference", "interval"), judged[configuration], strict=True))
        runs.append(made_up_run(id, {"r": configuration}, score, configuration=configuration, **tie))
    runs[0].selected_step = 40
    report(runs, finding=f"Run 1 won. {HTML}", interval_notes=[HTML], compared_metric="eval_loss_per_token")

    expect(page.locator("#finding :is(p, li)")).to_have_text([f"Run 1 won. {HTML}", HTML])
    expect(page.locator("#figures")).to_contain_text("Best mean eval_loss1.5000of 2 seeds; run 1 has 1 at step 40")
    expect(column(page, "run")).to_have_text(["1best", "2tied", "3tied", "4tied", "5"])
    expect(column(page, "seeds' mean")).to_have_text(
        ["1.5000 ± 0.7071 (2)"] * 2 + ["1.7500 ± 1.7678 (2)"] * 2 + ["3.5000 (1 seed)"]
    )
    expect(column(page, "vs. best")).to_have_text(["0", "0", "+0.2500", "+0.2500", "+2"])
    expect(column(page, "95% interval")).to_have_text(["", "", *[f"{MINUS}0.5000 to +1"] * 2, "+1.5000 to +2.5000"])
    expect(column(page, "step").first).to_have_text("100/100 (best 40)")
    expect(page.locator("#legend")).to_contain_text("between the seeds' means of eval_loss_per_token")
    for run, crosses_zero in (3, True), (5, False):
        zero, span = (row(page, run).locator(part).bounding_box() for part in (".zero", ".span"))
        assert (span["x"] < zero["x"] < span["x"] + span["width"]) == crosses_zero
    type_into(page.get_by_label("Filter the runs"), "tied")
    expect_listed(page, [1, 2, 3, 4])


def test_a_sweep_without_intervals_says_why_and_has_no_empty_parts(page, report):
    report([made_up_run(id, {"r": id}, id) for id in (1, 2)], interval_notes=["None were kept."])
    expect(page.locator("#legend")).to_have_text("None were kept.")
    expect(page.locator("#importance")).to_contain_text(
        "at least 8 configurations that have ended, and this sweep has 2"
    )
    assert {"vs. best", "95% interval", "seeds' mean"}.isdisjoint(page.locator("#ranking th").all_inner_texts())
    for part in ("#finding", "#answers", "#evaluations-card"):
        expect(page.locator(part)).to_be_hidden()


def test_the_copied_export_command_gives_a_shell_the_sweeps_very_name(page, report, tmp_path):
    name = """~it's  "$(echo a)" `echo b` \\ *; é!"""
    report([made_up_run(id, {"r": id}, id, model="somewhere") for id in (1, 2)], name=name)

    def pasted_arguments():
        type_into(field := page.get_by_label("Filter the runs"), "")
        page.keyboard.press("Control+V")
        script = f'tunefleet() {{ printf "%s\\n" "$@"; }}; {field.input_value()}'
        type_into(field, "")
        return subprocess.check_output(["sh", "-c", script], cwd=tmp_path, text=True).splitlines()

    button(page.locator("#finding"), "Copy").click()
    expect(button(page, "Copied")).to_be_visible()
    assert pasted_arguments() == ["export", name, "1", "--to", "it-s-echo-a-echo-b-é-run-1"]

    page.evaluate("delete Navigator.prototype.clipboard")  # As on another host's dashboard, over plain HTTP.
    row(page, 2).press("Enter")
    button(page.locator("#details"), "Copy").press("Enter")
    page.keyboard.press("Escape")
    assert pasted_arguments()[:3] == ["export", name, "2"]


def test_the_kept_scores_of_evaluate_are_shown_the_latest_first(page, report):
    scored = [
        EvaluatedRun(id=2, step=100, metrics={"eval_loss": 1, "eval_bleu": 30, "eval_runtime": 9}, tied=True),
        EvaluatedRun(id=7, step=50, metrics={"eval_loss": 2}, tied=True, difference=1, interval=(-1, 3)),
        EvaluatedRun(id=1, step=100, metrics={}, error=HTML),
    ]
    judged = {"objective": {"eval_loss": "min"}, "compared_metric": "eval_loss_per_token", "runs": scored}
    evaluations = [EvaluationView(data=data, data_key=data, at=0, **judged) for data in ("first.csv", HTML)]
    report([made_up_run(id, {"r": id}, id) for id in (1, 2)], evaluations=evaluations)
    expect(page.locator(".evaluation h3")).to_contain_text([HTML, "first.csv"])
    latest = page.locator(".evaluation").first
    assert [line.locator("th, td").all_text_contents() for line in latest.locator("tr").all()] == [
        ["run", "eval_loss", "vs. best", "95% interval", "values", "step", "eval_bleu"],
        ["2best here", "1", DASH, "", "r=2", "100", "30"],
        ["7 (deleted)tied", "2", "+1", f"{MINUS}1 to +3", "", "50", DASH],
        ["1", DASH, DASH, "", "r=1", "100", DASH],
    ]
    expect(latest.locator(".notice")).to_have_text(f"Run 1: {HTML}")
    expect(latest.locator(".legend")).to_contain_text("the difference in eval_loss_per_token.")
    latest.get_by_role("link", name="2").click()
    expect(page.locator("#run-title")).to_contain_text("Run 2")


def test_each_value_has_a_plot_whose_points_answer_the_pointer(page, report):
    values = itertools.product([10 ** (power / 3 - 6) for power in range(10)], [HTML, "plain"])
    runs = [made_up_run(id, {"rate": rate, "name": name}, id) for id, (rate, name) in enumerate(values, 1)]
    runs[0].state, runs[18].state, runs[19].score = "diverged", "pruned", 1e9
    report(runs)
    expect(page.locator("#importance")).to_contain_text("1 of the 20 runs were pruned")
    expect(page.locator("#scatter-legend")).to_contain_text("not at its last step")
    page.locator("#scatters").scroll_into_view_if_needed()
    pixel = {run: page.evaluate(PIXEL_OF, ["rate", run]) for run in (1, 2, 8, 14, 18, 20)}
    assert pixel[8][0] - pixel[2][0] == pytest.approx(pixel[14][0] - pixel[8][0]), "The scale is not logarithmic."
    assert pixel[2][1] - pixel[18][1] > 100, "The run that blew up has flattened the others."
    assert pixel[1][1] == pixel[20][1] < pixel[18][1], "A diverged run belongs at the worst edge, whatever its score."
    page.mouse.move(*page.evaluate(PIXEL_OF, ["name", 9]))
    expect(page.locator(".scatter .tip").last).to_contain_text(f"name={HTML}\ncompleted at step 100, eval_loss 9")
    page.mouse.click(*pixel[14])
    expect(page.locator("#run-title")).to_contain_text("Run 14")


def test_a_report_holds_the_rows_on_which_its_leaders_differ_most_and_says_so(page, report, tmp_path):
    def predictions(run):
        losses = [1 + run * (row == 10 * run) + (run > 1) * row / 1e4 for row in range(1, 501)]
        losses[9] = 1
        return made_up_predictions(losses, [f"{HTML} {run} {'long ' * 900}end"] * 500)

    runs = [made_up_run(id, {"r": id}, id, predictions=str(id)) for id in range(1, 13)]
    kept = {str(id): predictions(id) for id in range(1, 13)}
    kept["4"].rows_key = "other rows"
    report(runs, kept)
    assert (tmp_path / "report.html").stat().st_size < 1_500_000
    answers, rows = page.locator("#answers"), page.locator("#answers article > small")
    for said in ("the answers of 10 leading runs", "holds 100 of the 500 rows", "characters are left out", HTML):
        expect(answers).to_contain_text(said)
    expect(rows).to_have_text(["Row 20", *(f"Row {row}" for row in range(500, 491, -1))])
    expect(answers.locator(".answer small").nth(1)).to_have_text("eval_loss 3.0020")
    assert page.locator("img").count() == 0

    page.get_by_label("Second run").press("ArrowDown")
    expect(rows.first).to_have_text("Row 30")
    page.keyboard.press("ArrowDown")
    expect(answers).to_contain_text("Runs 1 and 4 were evaluated on different rows")
    row(page, 9).press("Enter")
    button(page, "Compare its answers").click()
    expect(rows.first).to_have_text("Row 90")
    expect(rows.first).to_be_in_viewport()


def test_the_dashboard_pages_through_all_rows_and_keeps_them_while_they_are_read(api, model, page):
    def evaluate(run, step, losses):
        predictions = made_up_predictions(losses, [f"run {run} at {step}"] * len(losses), step=step)
        location = keep(api, m.RunKey(sweep.id, run), step, predictions)
        logged = [m.Row(step=step, at=step, values={"eval_loss": run})]
        sweep.report(run, m.Progress, step=step, total_steps=100, rows=logged, predictions=location)

    clear(api)
    sweep = PlayedSweep(api, model, data=SCORED, args={"weight_decay": choice(0.1, 0.2)})
    evaluate(1, 10, [1] * 10_000)
    evaluate(2, 10, [*range(9_999), None])
    sweep.open_in(page)
    answers, rows = page.locator("#answers"), page.locator("#answers article > small")
    answers.scroll_into_view_if_needed()
    expect(rows.first).to_have_text("Row 9,999")
    expect(answers).to_contain_text("Run 1 has the higher eval_loss on 1 of 9,999 scored rows, and run 2 on 9,997.")
    expect(answers).to_contain_text("1 and 1 different texts for 10,000 prompts")
    expect(button(page, "Previous rows")).to_be_disabled()
    button(page, "Next rows").click()
    page.keyboard.press("Enter")
    expect(page.locator("#page-range")).to_have_text(f"21{DASH}30 of 10,000")
    expect(rows).to_have_text([f"Row {row:,}" for row in range(9_979, 9_969, -1)])

    evaluate(2, 20, [5, *[1] * 9_999])
    expect(button(page, "Load the latest")).to_be_visible()
    expect(rows.first).to_have_text("Row 9,979")
    button(page, "Load the latest").click()
    expect(rows.first).to_have_text("Row 1")
    expect(answers).to_contain_text("Run 1 answered at step 10, and run 2 at step 20.")


def test_the_dashboard_asks_what_mattered_only_once_that_is_in_view(api, model, page):
    def rows_of(key):
        return [m.Row(step=1, at=1, values={"eval_loss": (key.run - 1) % 4})]

    clear(api)
    args = {"learning_rate": choice(1e-4, 1e-3, 1e-2), "weight_decay": choice(0.1, 0.2, 0.3, 0.4)}
    sweep, asked = PlayedSweep(api, model, data=SCORED, args=args), []
    pretend_to_train(api, rows_of)
    page.set_viewport_size({"width": 1280, "height": 700})
    page.on("request", lambda request: request.url.endswith("/importance") and asked.append(request))
    sweep.open_in(page)
    value_in(page, "timeline.content.bars.length")
    assert asked == []

    page.locator("#mattered").scroll_into_view_if_needed()
    frame = Client(api.url, TOKEN).sweep(sweep.name).importance()
    assert (frame.parameter[0], frame.importance[0] > 0.9) == ("args.weight_decay", True)
    expect(page.locator(".shares")).to_contain_text(f"weight_decay{frame.importance[0]:.0%}learning_rate")
    page.evaluate("update()")
    assert len(asked) == 1


def test_baselines_are_lines_and_not_points_and_are_never_called_best(page, report):
    runs = [made_up_run(id, {"r": id}, id, model="somewhere", predictions="trained") for id in range(1, 12)]
    for id, kind, score in (12, "5-shot", 0.5), (13, "untuned", 900):
        at_once = {"is_baseline": True, "step": 0, "total_steps": 0, "predictions": "baseline"}
        runs.append(made_up_run(id, {"baseline": kind}, score, **at_once))
    scored = [EvaluatedRun(id=id, step=step, metrics={"eval_loss": step}) for id, step in ((12, 0), (1, 100))]
    evaluation = EvaluationView(data="test.csv", data_key="", at=0, objective={"eval_loss": "min"}, runs=scored)
    kept = {"trained": made_up_predictions([1, 2]), "baseline": made_up_predictions([3, 9], step=0)}
    report(runs, kept, evaluations=[evaluation])

    expect(row(page, 12).locator(".tag")).to_have_text(["5-shot baseline"])
    expect(column(page, "step").first).to_have_text(DASH)
    expect(page.locator(".evaluation td:first-child")).to_have_text(["12", "1best here"])
    expect(page.locator(".scatter")).to_have_count(1)
    points, levels = (page.evaluate(f"scatters.get('r').content.{part}") for part in ("lines.length", "levels"))
    assert (points, [(level["run"], level["mayLeave"]) for level in levels]) == (11, [(12, False), (13, True)])
    expect(page.locator(".answer b")).to_have_text(["Run 1", "Run 12"] * 2)
    row(page, 13).press("Enter")
    expect(page.locator("#run-results button")).to_have_text(["Compare its answers"])
    button(page, "Compare its answers").click()
    expect(page.locator(".answer .tag")).to_have_text(["untuned baseline"] * 2)
    expect(page.locator("#answers")).not_to_contain_text("step 0")


def test_a_sweep_that_only_evaluates_counts_prompts_and_says_what_a_dropped_run_has_not_answered(page, report):
    runs = [made_up_run(id, {"n": id}, id, predictions=str(id), step=4 - id, total_steps=3) for id in (1, 2)]
    runs[1].state = "pruned"
    kept = {
        "1": made_up_predictions([1, 1, 1], ["a", "b", "c"], step=3),
        "2": made_up_predictions([None, 1, 4], [None, "b", "d"], step=2),
    }
    report(runs, kept, trains=False)
    expect(page.locator("#figures")).to_contain_text("Prompts answered5of 6, 1 saved")
    expect(page.locator("#ranking th button").last).to_have_text("prompts")
    expect(page.locator("#charts canvas:visible")).to_have_count(1)
    expect(page.locator("#answers")).to_contain_text("Run 1 has answered 3 prompts, and run 2 has answered 2.")
    expect(page.locator("#answers article > small")).to_have_text(["Row 3", "Row 2", "Row 1"])
    expect(page.locator(".answer").last).to_have_text("Run 2It has not answered this prompt.")


@pytest.mark.parametrize("trainer", ["none", "sft"])
def test_a_run_that_does_not_train_is_cloned_fresh_with_other_generation_settings(api, model, page, trainer):
    clear(api)
    metrics = {"builtin": ["chrf"], "generation": {"max_new_tokens": 8, "stop_strings": ["a", "b"]}}
    sweep = PlayedSweep(api, model, trainer=trainer, data=SCORED, metrics=metrics, baselines=[{"few_shot": 1}])
    sweep.open_in(page)
    button(row(page, 1 if trainer == "none" else 2), "Clone").click()
    form = page.locator("dialog")
    expect(form.get_by_label("metrics.generation.stop_strings")).to_have_value('["a","b"]')
    expect(form.get_by_role("radio")).to_have_count(0)
    type_into(form.get_by_label("metrics.generation.max_new_tokens"), "16\n")
    expect(row(page, 3)).to_be_visible()
    assert (sweep.runs[2].start, sweep.runs[2].is_baseline) == ("fresh", trainer == "sft")
    assert sweep.config(3)["metrics"]["generation"] == metrics["generation"] | {"max_new_tokens": 16}
