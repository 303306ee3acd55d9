"""Recognizes a file that is given as a spec but is none: another tool's configuration, or an export's record."""

from tunefleet_common.errors import Fault, SpecError, shortened
from tunefleet_common.limits import MAX_FAULTS
from tunefleet_common.spec.space import Tree
from tunefleet_common.spec.trainers import DEFAULT_TRAINER
from tunefleet_common.spec.unknown_keys import HOW_TO_WRITE, FieldNames, place_of

_TELLTALE_KEYS = {
    "Axolotl": {"base_model", "sequence_len", "micro_batch_size", "val_set_size", "num_epochs", "sample_packing"},
    "LLaMA-Factory": {"stage", "finetuning_type", "cutoff_len", "template", "lora_target", "dataset"},
    "one of TRL's scripts": {
        "model_name_or_path", "dataset_name", "dataset_id_or_path", "dataset_mixer", "dataset_mixture", "datasets",
        "use_peft", "output_dir",
    },
}  # fmt: skip
_ALSO_KNOWN = {"adapter": "lora (for qlora, also set model.quantization to nf4)"}
"""Axolotl's key that a spec's `model` has in another sense."""
_TRAINER_NAMES = {"rm": "reward"}
_IS_A_RECORD = (
    "this is an export's tunefleet.json, which records a run but has neither its data nor its code. To train the model "
    "again, submit the bundle/spec.yaml that `tunefleet export --bundle --with-data` writes."
)


def require_spec(spec: Tree, catalog: FieldNames) -> None:
    """Raises a SpecError with one fault if `spec` is a file for another tool, each of whose keys would be a fault."""
    if "embeddings" in spec and "model" in spec:
        raise SpecError([Fault((), _IS_A_RECORD)])
    tool = next((tool for tool, keys in _TELLTALE_KEYS.items() if len(keys & spec.keys()) >= 2), None)
    if tool is None or "model" in spec or "data" in spec:
        return
    named = str(spec.get("trainer") or spec.get("rl") or spec.get("stage") or ("dpo" if "beta" in spec else ""))
    args_fields = catalog.get(_TRAINER_NAMES.get(named, named)) or catalog[DEFAULT_TRAINER]
    lines, unplaced = [], []
    unchanged: dict[str, list[str]] = {}
    for key in [shortened(str(key)) for key in spec if key not in ("name", "trainer")][: 4 * MAX_FAULTS]:
        place = _ALSO_KNOWN.get(key) or place_of(key, args_fields, catalog["lora"])
        if place is None:
            unplaced.append(key)
        elif place.partition(".")[2] == key:
            unchanged.setdefault(place.partition(".")[0], []).append(key)
        else:
            lines.append(f"{key} -> {place}. {HOW_TO_WRITE[key]}" if key in HOW_TO_WRITE else f"{key} -> {place}")
    lines += [f"Under {block}, by the same names: {', '.join(keys)}" for block, keys in unchanged.items()]
    if unplaced:
        lines.append(f"Without a counterpart: {', '.join(unplaced)}")
    problem = f"this looks like a file for {tool}. A spec has trainer, model, data, lora and args. The keys go here:"
    raise SpecError([Fault((), "\n  ".join([problem, *lines]))])
