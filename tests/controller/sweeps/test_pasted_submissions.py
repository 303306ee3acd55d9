"""Pasted settings and config objects on a real fleet: when submitting, submitting again and cloning."""

from trl import SFTConfig


def test_a_pasted_setting_is_told_once_and_its_run_is_known_under_either_name(fleet, spec, capsys):
    args = {"max_steps": 1, "bf16": False}
    spec |= {"chunks": 1}
    sweep = fleet.submit(spec | {"args": args | {"warmup_ratio": 0.5}})
    sweep.wait()
    assert capsys.readouterr().err.count("args.warmup_ratio is read as args.warmup_steps") == 1
    for same in (args | {"warmup_ratio": 0.5}, args | {"warmup_steps": 0.5}, SFTConfig(warmup_steps=0.5, **args)):
        assert list(fleet.submit(spec | {"args": same}).runs) == [1]

    capsys.readouterr()
    clone = sweep.runs[1].clone({"args": SFTConfig(**args), "args.max_seq_length": 64, "args.torch_dtype": "auto"})
    assert clone.params == {"args.max_length": 64, "model.dtype": "auto"}
    assert capsys.readouterr().err.count("args.max_seq_length is read as args.max_length") == 1

    # The dashboard and other users of the API send changes as they are typed.
    made = fleet._connection.controller().clone(sweep.name, 1, {"args.warmup_ratio": 0.25}, "fresh")
    assert made.params["args.warmup_steps"] == 0.25
    sweep.delete()
