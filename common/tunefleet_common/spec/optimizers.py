"""Describes each value of `args.optim`: either its runs match plain TRL exactly, or it is refused with a reason."""

from dataclasses import dataclass, replace

DEFAULT = "adamw_torch_fused"

_BETAS = ("adam_beta1", "adam_beta2")
_ADAM_ARGS = (*_BETAS, "adam_epsilon")


@dataclass(frozen=True)
class Package:
    module: str
    name_on_pypi: str


@dataclass(frozen=True)
class Optimizer:
    ignored_args: tuple[str, ...] = ()
    """The fields of `args` that Transformers does not pass on to this optimizer."""
    options: tuple[str, ...] = ()
    """The names that take effect in `args.optim_args`. `args.weight_decay` overrides any `weight_decay` there."""
    package: Package | None = None
    """What the workers need beside tunefleet's own dependencies."""
    is_low_rank: bool = False
    """Whether the optimizer projects the gradients of `args.optim_target_modules`."""
    warms_up_itself: bool = False
    """Whether the optimizer follows `args.warmup_steps` under any schedule."""
    writes_outside_step: bool = False
    """Whether the optimizer changes the weights in the backward pass, or when an evaluation begins and ends."""
    needs_gpu: bool = False
    uses_triton: bool = False
    """Whether the optimizer uses Triton's kernels, which need a GPU, wherever Triton is installed."""


_PROJECTION = ("rank", "update_proj_gap", "scale", "proj_type")
_ADEMAMIX = Optimizer(options=("beta1", "beta2", "beta3", "alpha", "eps", "t_alpha", "t_beta3"))
_LION = Optimizer(ignored_args=("adam_epsilon",))
_GALORE = Optimizer(
    (*_ADAM_ARGS, "weight_decay"), _PROJECTION, Package("galore_torch", "galore-torch"), is_low_rank=True
)
_APOLLO = Optimizer(
    ("weight_decay",), (*_PROJECTION, "proj", "scale_type"), Package("apollo_torch", "apollo-torch"), is_low_rank=True
)
_LOMO = Package("lomo_optim", "lomo-optim")
_IGNORED_BY_LOMO = (*_ADAM_ARGS, "weight_decay", "max_grad_norm")
_SCHEDULE_FREE, _AVERAGING = Package("schedulefree", "schedulefree"), ("weight_lr_power", "r")

_FROM_BITSANDBYTES = {
    **dict.fromkeys(("adamw_8bit", "adamw_bnb_8bit", "paged_adamw_8bit", "paged_adamw_32bit"), Optimizer()),
    **dict.fromkeys(("ademamix", "ademamix_8bit", "paged_ademamix_8bit", "paged_ademamix_32bit"), _ADEMAMIX),
    **dict.fromkeys(("lion_8bit", "lion_32bit", "paged_lion_8bit", "paged_lion_32bit"), _LION),
    **dict.fromkeys(("rmsprop_bnb", "rmsprop_bnb_8bit", "rmsprop_bnb_32bit"), Optimizer(_ADAM_ARGS)),
}

EXACT: dict[str, Optimizer] = {
    # From torch and Transformers.
    "adamw_torch": Optimizer(),
    "adamw_torch_fused": Optimizer(),
    "adafactor": Optimizer(_ADAM_ARGS),
    "sgd": Optimizer(_ADAM_ARGS, ("momentum", "dampening", "nesterov")),
    "adagrad": Optimizer(_ADAM_ARGS, ("lr_decay", "eps")),
    "rmsprop": Optimizer(_ADAM_ARGS, ("momentum", "alpha", "eps", "centered")),
    **_FROM_BITSANDBYTES,
    # From other packages.
    "galore_adamw": _GALORE,
    "galore_adafactor": _GALORE,
    "galore_adamw_layerwise": replace(_GALORE, writes_outside_step=True),
    "apollo_adamw": _APOLLO,
    "apollo_adamw_layerwise": replace(_APOLLO, ignored_args=_GALORE.ignored_args, writes_outside_step=True),
    "lomo": Optimizer(_IGNORED_BY_LOMO, package=_LOMO, writes_outside_step=True),
    "adalomo": Optimizer(_IGNORED_BY_LOMO, package=_LOMO, writes_outside_step=True, needs_gpu=True),
    "schedule_free_adamw": Optimizer((), _AVERAGING, _SCHEDULE_FREE, warms_up_itself=True, writes_outside_step=True),
    "schedule_free_radam": Optimizer((), _AVERAGING, _SCHEDULE_FREE, writes_outside_step=True),
    "schedule_free_sgd": Optimizer(
        _ADAM_ARGS, _AVERAGING, _SCHEDULE_FREE, warms_up_itself=True, writes_outside_step=True
    ),
    "stable_adamw": Optimizer(
        (), ("max_lr", "kahan_sum", "decouple_lr"), Package("optimi", "torch-optimi"), uses_triton=True
    ),
}

_OTHER_DEVICE = "it needs another kind of device than a CPU or an NVIDIA GPU. Use adamw_torch_fused"
_OLD_BITSANDBYTES = "it passes bitsandbytes the arguments of an older version. Use galore_adamw"
_TORCHAO = "a snapshot cannot hold torchao's quantized moments. Use adamw_8bit"

REFUSED: dict[str, str] = {
    "adamw_torch_xla": _OTHER_DEVICE,
    "adamw_torch_npu_fused": _OTHER_DEVICE,
    "adamw_anyprecision": "a snapshot cannot hold its settings. For Kahan summation, use stable_adamw",
    "adamw_torch_4bit": _TORCHAO,
    "adamw_torch_8bit": _TORCHAO,
    "galore_adamw_8bit": _OLD_BITSANDBYTES,
    "galore_adamw_8bit_layerwise": _OLD_BITSANDBYTES,
    "galore_adafactor_layerwise": "Transformers gives it arguments that it refuses. Use galore_adafactor",
    "grokadamw": "it keeps its moments outside the optimizer's state, where a snapshot looks for them. Use adamw_torch",
}
"""Why each optimizer is refused, and what to use instead."""

_LAYERWISE = "Transformers runs layerwise optimizers only on one device"
_DRIFTS = "it updates the weights before DDP has averaged the gradients, so the devices' models drift apart. Use sgd"
_INSTEAD = "Use adamw_torch_fused, or remove args.fsdp to train with DDP"
_UNSHARDED_MOMENTS = f"its moments do not fit sharded weights. {_INSTEAD}"

REFUSED_UNDER_DDP: dict[str, str] = {
    "galore_adamw_layerwise": f"{_LAYERWISE}. Use galore_adamw",
    "apollo_adamw_layerwise": f"{_LAYERWISE}. Use apollo_adamw",
    "lomo": _DRIFTS,
    "adalomo": _DRIFTS,
}
"""The same for a run on several devices, where plain TRL fails with these too."""

REFUSED_UNDER_FSDP: dict[str, str] = {
    **dict.fromkeys(_FROM_BITSANDBYTES, f"bitsandbytes' kernels take no sharded weights. {_INSTEAD}"),
    **dict.fromkeys(("adafactor", "galore_adafactor"), _UNSHARDED_MOMENTS),
    **dict.fromkeys(("galore_adamw_layerwise", "apollo_adamw_layerwise"), f"{_LAYERWISE}. Use galore_adamw"),
    "adalomo": "its moments do not fit sharded weights. Use adamw_torch_fused",
    "stable_adamw": f"its Triton kernels take no sharded weights. {_INSTEAD}",
    "apollo_adamw": f"it loses its projections' seeds when the weights are sharded. {_INSTEAD}",
}


def optimizer_of(args: dict[str, object]) -> Optimizer:
    """Describes the run's optimizer. A stored run whose optimizer is now refused gets the default description."""
    return EXACT.get(str(args.get("optim", DEFAULT)), Optimizer())


def option_names(args: dict[str, object]) -> list[str]:
    """The names in `args.optim_args`, which has the form `rank=64, scale=0.5`."""
    text = str(args.get("optim_args") or "").replace(" ", "")
    return [pair.partition("=")[0] for pair in text.split(",")] if text else []
