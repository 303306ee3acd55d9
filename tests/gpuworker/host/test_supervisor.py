"""How supervisors name their workers, and claim their devices."""

import pytest

from tunefleet import InputError
from tunefleet_common.system.devices import Device
from tunefleet_common.system.settings import Settings
from tunefleet_gpuworker.host.shared_memory import Membership
from tunefleet_gpuworker.host.supervisor import _identify


@pytest.fixture
def two_supervisors(tmp_path):
    settings = Settings(home=tmp_path / "home", shm_dir=tmp_path)
    return Membership(settings), Membership(settings)


def test_the_slots_of_a_device_share_its_id_and_a_single_slot_has_the_devices_name(two_supervisors):
    first, second = two_supervisors
    workers = _identify(Device("", "CPU", 1, slots=2), first, "here") + _identify(Device("", "CPU", 1), second, "here")
    assert [(worker.name, worker.device_id, worker.slots) for worker in workers] == [
        ("here.cpu0-slot0", f"{first.host}.cpu0", 2),
        ("here.cpu0-slot1", f"{first.host}.cpu0", 2),
        ("here.cpu1", f"{first.host}.cpu1", 1),
    ]
    assert workers[2].id == workers[2].device_id
    assert workers[0].network == workers[2].network != ""
    assert first.workers == 3


@pytest.mark.parametrize(("taken", "wanted"), [(1, 2), (2, 1), (2, 3)])
def test_a_gpu_that_has_workers_is_refused_to_another_supervisor_also_after_a_wipe(two_supervisors, taken, wanted):
    first, second = two_supervisors
    _identify(Device("0", "GPU 0", 1, slots=taken), first, "here")
    first.remove()
    first.renew()
    with pytest.raises(InputError, match="GPU 0 already has a worker"):
        _identify(Device("0", "GPU 0", 1, slots=wanted), second, "here")
    assert first.workers == taken


def test_a_mig_instance_joins_no_group(two_supervisors):
    (worker,) = _identify(Device("0.1", "GPU 0.1", 1, uuid="MIG-1234"), two_supervisors[0], "here")
    assert worker.network == ""
