"""A sweep whose runs a test plays, on a controller from `servers.running_controller`, and its page in a browser."""

from playwright.sync_api import expect

from support.servers import TOKEN, submit_rows
from tunefleet_common.protocol import login_tickets
from tunefleet_common.protocol import messages as m
from tunefleet_controller.scheduler.events import Delete


def clear(api):
    """With a worker there, the controller would ask its host about the next sweep's model."""
    with api.controller.reading() as fleet:
        api.controller.apply([*(m.Left(worker=worker) for worker in fleet.workers), *map(Delete, fleet.sweeps)])


class PlayedSweep:
    """Its runs wait until one of them first reports. Each then has a made-up worker."""

    TOTAL_STEPS = 100

    def __init__(self, api, model, name="played", **spec):
        self.api, self.name = api, name
        self.id = submit_rows(api, model, name, **spec).raise_for_status().json()["id"]

    @property
    def runs(self):
        return self.api.views.sweep(self.id).runs

    @property
    def states(self):
        return [run.state for run in self.runs]

    def config(self, run):
        return self.api.http.get(f"/sweeps/.{self.id}/runs/{run}/config").json()

    def report(self, run, kind, **values):
        for each in self.runs:
            info = m.WorkerInfo(id=str(each.id), name=f"here.cpu{each.id}", host="h", device="CPU", session="s")
            self.api.controller.apply([m.Heartbeat(worker=info, pid=1)])
        with self.api.controller.reading() as fleet:
            leases = {worker.lease.run: worker.lease.id for worker in fleet.workers.values() if worker.lease}
            self.api.controller.apply([kind(lease=leases[self.id, run], **values)])

    def log(self, run, **curves):
        """Each curve is a mapping of steps to values."""
        steps = sorted({step for curve in curves.values() for step in curve})
        rows = [
            m.Row(step=step, at=step, values={name: curve[step] for name, curve in curves.items() if step in curve})
            for step in steps
        ]
        self.report(run, m.Progress, step=steps[-1], total_steps=self.TOTAL_STEPS, rows=rows)

    def open_in(self, page):
        page.goto(f"{login_tickets.login_link(self.api.url, TOKEN)}&sweep={self.name}")
        expect(page.locator("#title h1")).to_contain_text(self.name)


def row(page, run):
    return page.locator(f"tr[data-run='{run}']")


def button(place, name):
    return place.get_by_role("button", name=name, exact=True)


def expect_listed(page, runs):
    expect(page.locator("tbody tr")).to_have_count(len(runs))
    for place, run in enumerate(runs):
        expect(page.locator("tbody tr").nth(place)).to_have_attribute("data-run", str(run))


def type_into(field, text):
    """With real keys, which a handler could swallow. Playwright's `fill()` sends none."""
    field.click()
    field.press("Control+A")
    field.press("Backspace")
    field.press_sequentially(text)


def centre(locator):
    box = locator.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
