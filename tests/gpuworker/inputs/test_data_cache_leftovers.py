"""What a run of a deleted sweep leaves in the data cache does not keep later runs from their rows."""

from support import cases
from support.inprocess import Bench
from tunefleet_gpuworker.inputs.data import load_data


def test_a_cache_folder_that_has_lost_its_rows_is_made_again(tmp_path, spec, catalog):
    bench = Bench(tmp_path, spec, catalog)
    arguments = bench.config, bench.store, tmp_path / "cache", bench.builder.code
    folder = load_data(*arguments).folder
    for table in folder.glob("*.arrow"):
        table.unlink()
    (folder / "train-traits.json").write_text("[]")
    assert load_data(*arguments).train.to_list() == cases.TRAIN
