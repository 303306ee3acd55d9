"""Says why a run's evaluations keep no result for each row, as far as its configuration tells."""

from tunefleet_common.spec.config import RunConfig

PACKED = (
    "packed eval rows have no results of their own. Set `eval_packing: false` in args, which leaves the training packed"
)


def packs_eval_rows(config: RunConfig) -> bool:
    own = config.args.get("eval_packing")
    return bool(config.args.get("packing") if own is None else own)


def why_no_rows(config: RunConfig) -> str | None:
    """The end of a sentence, without its full stop. None if nothing in the configuration is a likely cause."""
    if packs_eval_rows(config):
        return PACKED
    accelerator = config.args.get("accelerator_config")
    suspects = {
        "trainer_class": config.trainer_class,
        "trainer_kwargs": config.trainer_kwargs,
        "dispatch_batches": isinstance(accelerator, dict) and accelerator.get("dispatch_batches"),
        "dataloader_in_order": config.args.get("dataloader_in_order") is False,
    }
    if named := [f"`{name}`" for name, is_set in suspects.items() if is_set]:
        return f"the results of the eval rows were not kept, which {' or '.join(named)} can cause"
    return None
