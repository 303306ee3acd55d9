"""The clone form offers a function's parameters and a mixture's `repeat`."""

from playwright.sync_api import expect

from support.played import PlayedSweep, button, row, type_into
from support.servers import SHA256, running_controller
from tunefleet import choice

expect.set_options(timeout=60_000)


def test_parameters_and_repeat_are_shown_and_changed_and_keep_their_types(tmp_path, fields, model, page):
    kwargs = {"alpha": choice(0.1, 0.5), "code": "7", "words": ["a", "b"], "tag": "old"}
    train = [{"file": {"upload": SHA256, "name": "rows"}, "format": {"call": "pkg.mod:shape", "kwargs": kwargs}}]
    with running_controller(tmp_path, fields, lease_seconds=3600) as api:
        sweep = PlayedSweep(api, model, data={"train": train})
        sweep.open_in(page)
        row(page, 2).press("Enter")
        expect(page.locator("#tab dd.differs")).to_have_text(["0.5"])
        button(row(page, 2), "Clone").click()
        form, key = page.locator("dialog"), "data.train.0.format.kwargs"
        expect(form.get_by_label(f"{key}.alpha")).to_be_focused()
        expect(form.get_by_label(f"{key}.code")).to_have_value('"7"')
        expect(form.get_by_label(f"{key}.words")).to_have_value('["a","b"]')
        for name, text in {"alpha": ".25", "code": '"8"', "tag": "new"}.items():
            type_into(form.get_by_label(f"{key}.{name}"), text)
        type_into(form.get_by_label("data.train.0.repeat"), "2\n")
        expect(row(page, 3)).to_contain_text("clone of 2")
        (entry,) = sweep.config(3)["data"]["train"]
    assert entry["repeat"] == 2
    assert entry["format"]["kwargs"] == {"alpha": 0.25, "code": "8", "words": ["a", "b"], "tag": "new"}
