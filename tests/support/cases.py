"""The configurations on which a run must equal plain TRL."""

from support import classes, functions, tiny

LORA = {"r": 4, "lora_alpha": 8, "lora_dropout": 0.2, "target_modules": "all-linear"}
ARGS = {"learning_rate": 5e-3, "per_device_train_batch_size": 4, "num_train_epochs": 2, "logging_steps": 1}
TRAIN, EVAL = tiny.rows(22), tiny.rows(5, seed=1)


def case(lora=LORA, data=None, **args):
    return {"lora": lora, "args": ARGS | args, "data": {"train": TRAIN, "eval": EVAL} | (data or {})}


def conversation(row):
    chat = tiny.as_chat(row)
    return {"messages": chat["prompt"] + chat["completion"]}


SFT = {
    "lora with dropout": case(),
    "full": case(lora=None, weight_decay=0.1),
    "accumulation": case(gradient_accumulation_steps=4, per_device_train_batch_size=2, num_train_epochs=3),
    "fractional epochs": case(num_train_epochs=2.4, lr_scheduler_type="cosine", warmup_steps=3),
    "max_steps": case(lora=None, max_steps=15, seed=7, data_seed=3),
    "fewer steps than chunks": case(max_steps=2),
    "packing": case(packing=True, max_length=32, per_device_train_batch_size=2, shuffle_dataset=True),
    "length grouping": case(train_sampling_strategy="group_by_length", num_train_epochs=3),
    "batch rebalancing": case(train_sampling_strategy="batch_rebalance", gradient_accumulation_steps=2),
    "global sampler": case(
        accelerator_config={"use_seedable_sampler": False}, dataloader_drop_last=True, per_device_eval_batch_size=2
    ),
    "loader processes": case(dataloader_num_workers=2),
    "persistent loader processes": case(
        dataloader_num_workers=1, dataloader_persistent_workers=True, eval_strategy="steps", eval_steps=5
    ),
    "logging window": case(logging_steps=5, include_num_input_tokens_seen="all"),
    "logs and evaluates by epoch": case(logging_strategy="epoch", eval_strategy="epoch", eval_on_start=True),
    "schedule from evaluations": case(
        lr_scheduler_type="reduce_lr_on_plateau",
        lr_scheduler_kwargs={"patience": 0, "threshold": 0.5},
        eval_strategy="steps",
        eval_steps=2,
    ),
    "bf16 and noise": case(bf16=True, neftune_noise_alpha=5, full_determinism=True, gradient_accumulation_steps=2),
    "adafactor": case(lora=None, optim="adafactor", activation_checkpointing=False),
    "assistant turns": case(
        assistant_only_loss=True, data={"train": list(map(conversation, TRAIN)), "eval": list(map(conversation, EVAL))}
    ),
}


def optimizer_case(optim, lora=None, **args):
    """In full by default, because bitsandbytes quantizes only the moments of weights with 4,096 values or more."""
    return case(lora, **{"optim": optim, "max_steps": 3, "weight_decay": 0.1} | args)


def low_rank_case(optim, options="", lora=None, **args):
    """The projection is used again at the second step, and renewed at the third."""
    options = ", ".join(filter(None, ["rank=4, update_proj_gap=2", options]))
    return optimizer_case(optim, lora, optim_args=options, optim_target_modules="all-linear", **args)


OPTIMIZERS = {
    "sgd": optimizer_case("sgd", optim_args="momentum=0.9, nesterov=true"),
    "rmsprop": optimizer_case("rmsprop", optim_args="momentum=0.5, centered=true"),
    "ademamix": optimizer_case("ademamix", optim_args="t_alpha=3, t_beta3=3"),
    "galore_adamw": low_rank_case("galore_adamw"),
    "galore_adamw, from both sides, under LoRA": low_rank_case("galore_adamw", "proj_type=full", LORA),
    "galore_adafactor": low_rank_case("galore_adafactor", "proj_type=left"),
    "galore_adamw_layerwise": low_rank_case("galore_adamw_layerwise"),
    "galore_adamw_layerwise, under LoRA": low_rank_case("galore_adamw_layerwise", lora=LORA),
    "apollo_adamw_layerwise": low_rank_case("apollo_adamw_layerwise"),
    "apollo_adamw": low_rank_case("apollo_adamw"),
    "apollo_adamw, by SVD": low_rank_case("apollo_adamw", "proj=svd, scale_type=tensor"),
    "schedule_free_adamw, with TRL's evaluations": optimizer_case(
        "schedule_free_adamw", LORA, eval_strategy="steps", eval_steps=2, warmup_steps=2, max_steps=5
    ),
    "schedule_free_radam": optimizer_case("schedule_free_radam", max_steps=7),  # Its first steps move no weight.
}
"""Those that need arguments. Each other choice of `optim` is tried as `optimizer_case(name)`."""


def dpo_case(lora=LORA, **args):
    return case(lora, {"train": tiny.pairs(14), "eval": tiny.pairs(4, seed=1)}, num_train_epochs=3, **args)


def grpo_case(lora=LORA, rewards=(functions.distinct_letters,), **args):
    data = {"train": tiny.rows(6), "eval": tiny.rows(2, seed=1)}
    args = {"num_generations": 2, "max_completion_length": 4, "num_train_epochs": 3} | args
    return case(lora, data, **args) | {"rewards": list(rewards)}


def with_model(config, **model):
    return config | {"model": model}


def sft_variants(folders):
    """Runs that quantize or change the base, between two that would show it if the shared base had changed."""
    name, added = folders["model"], {"additional_special_tokens": ["Reverse"]}
    unusual = {
        "in full with an 8-bit optimizer": case(lora=None, optim="adamw_8bit"),
        "nf4 with an 8-bit optimizer": with_model(
            case(LORA | {"r": 64}, optim="adamw_8bit"), name=name, quantization="nf4"
        ),
        "fp4 in bfloat16, paged": with_model(
            case(LORA | {"r": 64}, optim="paged_ademamix_8bit", bf16=True),
            name=name,
            quantization="fp4",
            dtype="bfloat16",
        ),
        "int8": with_model(case(), name=name, quantization="int8"),
        "already quantized": with_model(case(), name=folders["quantized"]),
        "converted dtype": with_model(case(), name=name, dtype="bfloat16"),
        "DoRA and rsLoRA": case(LORA | {"use_dora": True, "use_rslora": True}),
        "PiSSA": case(LORA | {"init_lora_weights": "pissa"}),
        "OLoRA": case(LORA | {"init_lora_weights": "olora"}),
        "trained biases": case(LORA | {"bias": "all"}),
        "modules to save": case(LORA | {"modules_to_save": ["norm"]}),
        "added tokens": with_model(
            case(LORA | {"modules_to_save": ["embed_tokens", "lm_head"]}), name=name, tokenizer_kwargs=added
        ),
        "tokens added to those of a saved tokenizer": with_model(
            case(LORA | {"modules_to_save": ["embed_tokens", "lm_head"]}),
            name=folders["with extra tokens"],
            tokenizer_kwargs=added,
        ),
        "a schedule-free optimizer": case(optim="schedule_free_adamw", lr_scheduler_type="constant"),
        # TRL cannot train single tokens of an embedding that is tied to the head.
        "tokens from a chat template": case(
            LORA | {"modules_to_save": ["lm_head"]}, chat_template_path=folders["template"]
        )
        | {"model": folders["other"]},
        "a starting adapter": with_model(case(lora=None), name=name, adapter=folders["adapter"]),
        "a merged adapter": with_model(case(), name=name, adapter=folders["adapter"]),
        "a factory": with_model(case(), factory=functions.noisy_model, kwargs={"name": name}),
        "a factory in full": with_model(case(lora=None), factory=functions.noisy_model, kwargs={"name": name}),
        "a random collator": case(gradient_accumulation_steps=2) | {"trainer_kwargs": functions.masking_collator},
        "a random collator in processes": case(dataloader_num_workers=1)
        | {"trainer_kwargs": functions.masking_collator},
        "frozen layers": with_model(case(lora=None), name=name) | {"trainer_kwargs": functions.freezing_layer_0},
        "a callback with state": case() | {"trainer_kwargs": functions.stateful_callback},
    }
    return {"bystander before": case(seed=1), **unusual, "bystander after": case(seed=2)}


DPO_LOSSES = ["sigmoid", "hinge", "ipo", "exo_pair", "nca_pair", "robust", "bco_pair", "sppo_hard", "aot"]
DPO_LOSSES += ["aot_unpaired", "apo_zero", "apo_down", "discopop", "sft", "sigmoid_norm", "udpo"]


def dpo(folders):
    precomputed = {"precompute_ref_log_probs": True, "disable_dropout": False}
    return {
        "lora": dpo_case(logging_steps=5, disable_dropout=False),
        "full": dpo_case(lora=None, gradient_accumulation_steps=3),
        "every loss type": dpo_case(loss_type=DPO_LOSSES, label_smoothing=0.1),
        "a named reference": dpo_case(loss_type="ipo") | {"reference": folders["other"]},
        "a named reference in full": dpo_case(lora=None) | {"reference": folders["other"]},
        "precomputed": dpo_case(**precomputed),
        "precomputed, with trained biases": dpo_case(LORA | {"bias": "all"}, **precomputed),
        "precomputed in full": dpo_case(lora=None, **precomputed),
        "precomputed, cut shorter": dpo_case(lora=None, max_length=12, **precomputed),
        "a starting adapter": with_model(dpo_case(lora=None), name=folders["model"], adapter=folders["adapter"]),
    }


def grpo(folders):
    rewards = [functions.distinct_letters, functions.noisy_length, {"model": folders["scorer"]}]
    return {
        "lora": grpo_case(logging_steps=2),
        "full, with a reference": grpo_case(lora=None, beta=0.1),
        "chunks end within a generation batch": grpo_case(
            beta=0.1, num_iterations=2, steps_per_generation=3, per_device_train_batch_size=2, log_completions=True
        ),
        "in full, within a generation batch": grpo_case(
            lora=None,
            steps_per_generation=3,
            gradient_accumulation_steps=2,
            per_device_train_batch_size=2,
            num_train_epochs=5,
        ),
        "several rewards and a model": grpo_case(rewards=rewards, reward_weights=[1, 0.5, 2], eval_strategy="epoch"),
        "adaptive entropy": grpo_case(use_adaptive_entropy=True, entropy_coef=0.1, entropy_target=9.0),
        "a starting adapter": with_model(
            grpo_case(lora=None, beta=0.1), name=folders["model"], adapter=folders["adapter"]
        ),
    }


def kto_case(lora=LORA, **args):
    return case(lora, {"train": tiny.labelled(14), "eval": tiny.labelled(5, seed=1)}, **args)


def kto(folders):
    pairs = {"data": {"train": tiny.pairs(7), "eval": tiny.pairs(2, seed=1)}}
    return {
        "lora": kto_case(logging_steps=3, disable_dropout=False),
        "another seed": kto_case(logging_steps=3, disable_dropout=False, seed=5),
        "another batch": kto_case(logging_steps=3, disable_dropout=False, per_device_train_batch_size=3),
        "full, from pairs": kto_case(lora=None, undesirable_weight=2.0) | pairs,
        "precomputed in full": kto_case(lora=None, precompute_ref_log_probs=True, disable_dropout=False),
        "a named reference, unpaired": kto_case(loss_type="apo_zero_unpaired", train_sampling_strategy="random")
        | {"reference": folders["other"]},
    }


def rloo(folders):
    rewards = [functions.noisy_length, {"model": folders["scorer"]}]
    return {
        "lora": grpo_case(logging_steps=2, rewards=rewards, reward_clip_range=[0.0, 9.0]),
        "full, within a generation batch": grpo_case(
            lora=None, num_iterations=2, steps_per_generation=3, per_device_train_batch_size=2, log_completions=True
        ),
    }


def reward_case(lora=LORA, **args):
    return case(lora, {"train": tiny.pairs(14), "eval": tiny.pairs(4, seed=1)}, **args)


def reward(folders):
    chats = [tiny.as_chat(pair) | {"margin": number / 10} for number, pair in enumerate(tiny.pairs(10))]
    return {
        "lora": reward_case(logging_steps=3, disable_dropout=False),
        "another seed": reward_case(logging_steps=3, disable_dropout=False, seed=5),
        "full": reward_case(lora=None, seed=5, center_rewards_coefficient=0.1, gradient_accumulation_steps=2),
        "qlora": with_model(reward_case(), name=folders["model"], quantization="nf4"),
        "chats with margins": reward_case() | {"data": {"train": chats, "eval": chats[:2]}},
        "a trained head": reward_case() | {"model": folders["scorer"]},
    }


def distillation_case(folders, lora=LORA, **args):
    data = {"train": tiny.rows(10), "eval": tiny.rows(2, seed=1)}
    return case(lora, data, max_completion_length=4, **args) | {"teacher": folders["other"]}


def distillation(folders):
    return {
        "lora": distillation_case(folders, logging_steps=2, num_train_epochs=3, log_completions=True),
        "full": distillation_case(
            folders, None, beta=0.5, gradient_accumulation_steps=2, per_device_train_batch_size=2
        ),
    }


def own_classes(folders):
    curriculum = {"trainer_class": classes.CurriculumTrainer, "config_class": classes.CurriculumConfig}
    chats = {"train": list(map(conversation, TRAIN[:10])), "eval": list(map(conversation, EVAL[:2]))}
    gkd = {"trainer_class": classes.GKDTrainer, "config_class": classes.GKDConfig, "teacher": folders["other"]}
    return {
        "state of its own": case(momentum=0.7, gradient_accumulation_steps=2, logging_steps=2) | curriculum,
        "in full, with TRL's evaluations": case(lora=None, eval_strategy="steps", eval_steps=5) | curriculum,
        "GKD": case(data=chats, lmbda=0.7, max_new_tokens=3, seq_kd=True) | gkd,
    }


LAYOUTS = {"DDP on 2": (2, {}), "DDP on 3": (3, {}), "FSDP2 on 2": (2, {"fsdp": True})}
"""The ways to put a run on several devices: their number, and the arguments."""


def on_several_devices(folders, layout):
    """Each trainer's cases by name. Among them are chunks that end after one step, and within a generation batch."""
    devices, args = LAYOUTS[layout]
    args = args | {"per_device_train_batch_size": 2, "per_device_eval_batch_size": 2, "max_steps": 4}
    families = {
        "sft": {
            "lora": case(logging_steps=3, **args),
            "full": case(lora=None, gradient_accumulation_steps=2, weight_decay=0.1, **args),
            "qlora": with_model(case(**args), name=folders["model"], quantization="nf4"),
        },
        "dpo": {
            "lora": dpo_case(disable_dropout=False, **args),
            "full, precomputed": dpo_case(lora=None, precompute_ref_log_probs=True, **args),
        },
        "grpo": {
            "lora": grpo_case(steps_per_generation=2, **args),
            "full, with a reference": grpo_case(lora=None, beta=0.1, **args),
        },
    }
    if "fsdp" in args:
        rebalancing = args | {"train_sampling_strategy": "batch_rebalance", "max_steps": 6}
        new_tokens = case(LORA | {"modules_to_save": ["lm_head"]}, chat_template_path=folders["template"], **args)
        families["sft"] |= {
            "batch rebalancing in the second epoch": case(data={"train": TRAIN[:12]}, **rebalancing),
            "tokens from a chat template": new_tokens | {"model": folders["other"]},
            "moments in another shape": low_rank_case("galore_adamw", **args),
            "a callback that holds weights": case(**args) | {"trainer_kwargs": functions.stateful_callback},
        }
    shared = {"model": folders["model"], "devices_per_run": devices}
    return {
        trainer: {name: {"trainer": trainer} | shared | config for name, config in configs.items()}
        for trainer, configs in families.items()
    }


def as_sweep(name, specs, chunks):
    """One sweep of whole specs, which have the same trainer."""
    entries = [{key: value for key, value in spec.items() if key != "trainer"} for spec in specs]
    return {"name": name, "trainer": specs[0]["trainer"], "chunks": chunks, "trackers": [], "configs": entries}


FAMILIES = {
    "sft": ("sft", lambda _: SFT),
    "models": ("sft", sft_variants),
    "dpo": ("dpo", dpo),
    "grpo": ("grpo", grpo),
    "kto": ("kto", kto),
    "rloo": ("rloo", rloo),
    "reward": ("reward", reward),
    "distillation": ("distillation", distillation),
    "classes": ("sft", own_classes),
}
"""Each is trained as one sweep: its trainer, and its cases given the models' folders."""
