"""Sweeps in a real kernel."""

import queue

import pytest
from jupyter_client.manager import start_new_kernel

from support.fleets import wait_until


@pytest.fixture
def kernel(fleet):
    manager, client = start_new_kernel(env=fleet.env)
    yield manager, client
    client.stop_channels()
    manager.shutdown_kernel(now=True)


def next_message(client, kind):
    def receive():
        try:
            message = client.get_iopub_msg(timeout=1)
        except queue.Empty:
            return None
        return message["msg_type"] == kind and message["content"]

    return wait_until(receive)


def test_wait_draws_in_the_cell_and_an_interrupt_leaves_the_clean_running(fleet, spec, kernel, request):
    manager, client = kernel
    spec["args"] |= {"max_steps": 100_000, "run_name": {"choice": ["<b>one", "two"]}}
    sweep = fleet.submit(spec)
    request.addfinalizer(sweep.delete)  # Also after a failure, or it would keep the shared fleet from all later tests.
    # By default the kernel drops the cells that arrive while it is still handling an error.
    code = f"from tunefleet import Client; sweep = Client().sweep({sweep.name!r}); sweep.wait()"
    client.execute(code, stop_on_error=False)
    frames = set()
    wait_until(lambda: frames.add(next_message(client, "update_display_data")["data"]["text/html"]) or len(frames) > 1)
    assert all("<progress" in frame and "&lt;b&gt;one" in frame for frame in frames)

    manager.interrupt_kernel()
    assert next_message(client, "error")["ename"] == "KeyboardInterrupt"
    step = sweep.runs[1].step
    wait_until(lambda: sweep.runs[1].step > step)
    for code, rows in (("sweep", 3), ("sweep.runs[2]", 2)):
        client.execute(code)
        assert next_message(client, "execute_result")["data"]["text/html"].count("<tr>") == rows


def test_a_submit_that_uploads_warns_of_nothing(fleet, spec, kernel):
    _, client = kernel
    spec["data"] = {"train": [{"text": "rows that the fleet does not have yet"}]}
    said = []
    client.execute_interactive(
        f"from tunefleet import Client; Client().submit({spec!r}).delete()", output_hook=said.append, timeout=120
    )
    outputs = [message["content"] for message in said if message["msg_type"] in ("stream", "error", "display_data")]
    assert outputs == [{"name": "stderr", "text": f"Submitted {spec['name']}, with 1 run.\n"}]
