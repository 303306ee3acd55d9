"""Settings that the libraries accept and then ignore, or get wrong: each works, is warned of, or is refused."""

import pytest
import torch
from peft import AutoPeftModelForCausalLM, PeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen3MoeConfig, Qwen3MoeForCausalLM

from support import cases, tiny
from support.inprocess import Bench, read_state, train_rebuilding
from support.plain import assert_same
from tunefleet import InputError, choice
from tunefleet.submit.spec_file import load_spec
from tunefleet.submit.staging import stage
from tunefleet_common.spec.plan import make_plan
from tunefleet_gpuworker.inputs.user_code import describe
from tunefleet_gpuworker.state.pins import Pins
from tunefleet_gpuworker.state.snapshot_files import write_values

on_the_cpu = pytest.mark.skipif(torch.cuda.is_available(), reason="compares on the CPU, and would train on the GPU")

DPO, GRPO = {"trainer": "dpo", **cases.dpo_case()}, {"trainer": "grpo", **cases.grpo_case()}
ENDS = {"modules_to_save": ["embed_tokens", "lm_head"]}


def args(base=None, **values):
    return (base or {}) | {"args": (base["args"] if base else {}) | values}


def lora(**values):
    return {"lora": values}


@pytest.fixture
def at_submit(spec, catalog):
    def warnings(change):
        with stage(load_spec(spec | change), catalog) as staged:
            return make_plan(staged.spec, catalog).warnings

    return warnings


@pytest.fixture
def built(tmp_path, spec, catalog):
    """The trainer of `spec` with some of its keys replaced."""

    def build(change):
        bench = Bench(tmp_path, spec | change, catalog)
        return bench.builder.trainer(bench.config, Pins.of(bench.config))[0]

    return build


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (args(eval_steps=5), "args.eval_steps does nothing without eval_strategy: steps."),
        (args(eval_steps=5, eval_strategy="epoch"), "args.eval_steps does nothing"),
        (args(save_steps=5, save_strategy="epoch"), "args.save_steps does nothing"),
        (args(save_total_limit=2), "args.save_total_limit does nothing"),
        (args(logging_steps=5, logging_strategy="epoch"), "args.logging_steps does nothing"),
        (args(warmup_steps=5, lr_scheduler_type="constant"), "such as constant_with_warmup"),
        (args(lr_scheduler_type="constant", lr_scheduler_kwargs={"min_lr": 0.1}), "args.lr_scheduler_kwargs does"),
        (args(metric_for_best_model="eval_entropy"), "To rank the runs, set objective"),
        (args(packing_strategy="wrapped"), "args.packing_strategy does nothing without packing: true."),
        (args(hub_model_id="a/b"), "args.hub_model_id does nothing, because the fleet pushes nothing"),
        (args(max_steps=5, num_train_epochs=choice(1, 2)), "does nothing where args.max_steps is set"),
        (args(optim="sgd", adam_beta1=0.8), "does not pass it to the optimizer sgd"),
        (args(optim="lomo", weight_decay=0.1), "args.weight_decay does nothing"),
        (args(optim="sgd", optim_args="momentun=0.9"), "Did you mean 'momentum'?"),
        (args(optim_args="momentum=0.9"), "is no option of the optimizer adamw_torch_fused"),
        (args(optim_target_modules=["mlp"]), "without a GaLore or APOLLO optimizer"),
        (args(DPO, label_smoothing=0.1), "args.label_smoothing does nothing without a loss_type that smooths"),
        (args(DPO, label_smoothing_factor=0.1), "args.label_smoothing_factor does nothing"),
        (args(GRPO, entropy_target=1.0), "without use_adaptive_entropy: true"),
        (args(GRPO, loss_type="sapo", epsilon=0.1), "args.epsilon does nothing"),
        (args(GRPO, vllm_gpu_memory_utilization=0.5), "args.vllm_gpu_memory_utilization does nothing"),
        (args(GRPO, max_tool_calling_iterations=2), "does nothing without tools"),
        (args(dataset_kwargs={"append_concat_token": False}), "TRL reads only skip_prepare_dataset"),
        (args(gradient_checkpointing=True, activation_checkpointing=False), "is its newer name"),
        (lora(task_type="SEQ_CLS"), "is always CAUSAL_LM"),
        (lora(peft_type="IA3"), "the adapter is always LoRA"),
        (lora(revision="v2"), "Set model.revision"),
        (lora(loftq_config={"loftq_bits": 4}), "without init_lora_weights: loftq"),
        (lora(init_lora_weights="eva"), "needs a pass over the data"),
        (lora(init_lora_weights="pissa_niter_4"), "the export is not the model that was scored"),
        (lora(inference_mode=True, bias="all"), "lora.inference_mode freezes the adapter"),
        (lora(lora_alpha=0), "the adapter learns nothing"),
        ({"metrics": {"function": "json:dumps", "generation": {"temperature": 0.7}}}, "without do_sample: true"),
    ],
)
def test_a_setting_that_does_nothing_is_warned_of_at_submit(at_submit, change, message):
    (warning,) = at_submit(change)
    assert message in warning


@pytest.mark.parametrize(
    "change",
    [
        args(eval_steps=5, eval_strategy="steps", save_steps=5, save_total_limit=1, warmup_steps=5),
        args(logging_steps=5, logging_strategy="epoch", eval_strategy="steps"),
        args(warmup_steps=0, lr_scheduler_type="constant", max_steps=5, num_train_epochs=2),
        args(warmup_steps=5, lr_scheduler_type="constant", optim="schedule_free_adamw"),
        args(lr_scheduler_type="reduce_lr_on_plateau", eval_strategy="epoch", metric_for_best_model="entropy"),
        args(optim="galore_adamw", optim_target_modules=["mlp"], optim_args="rank=4, scale=2"),
        args(DPO, loss_type=["sigmoid", "robust"], label_smoothing=0.1),
        args(GRPO, epsilon=0.1, epsilon_high=0.3),
        lora(task_type="CAUSAL_LM", peft_type="LORA", inference_mode=False),
    ],
)
def test_the_same_setting_is_not_warned_of_where_it_works(at_submit, change):
    assert at_submit(change) == []


def test_a_lora_that_gives_no_usable_model_is_refused_at_submit(at_submit):
    with pytest.raises(InputError, match=r"lora\.inference_mode: this freezes the adapter"):
        at_submit(lora(inference_mode=True))


@pytest.mark.parametrize("task_type", ["SEQ_CLS", "SEQ_2_SEQ_LM"])
def test_another_task_type_gets_a_warning_and_its_export_loads(tmp_path, spec, catalog, at_submit, expected, task_type):
    change = lora(**spec["lora"], task_type=task_type)
    assert any(warning.startswith("lora.task_type does nothing") for warning in at_submit(change))
    folder, history = train_rebuilding(tmp_path, spec | change, catalog, at=())
    assert_same(folder, history, expected(spec))
    assert isinstance(AutoPeftModelForCausalLM.from_pretrained(folder), PeftModelForCausalLM)


@pytest.mark.parametrize(
    ("change", "beginning", "end"),
    [
        (lora(target_modules=["q_proj", "v_porj"]), "'v_porj' in lora.target_modules matches no module", "'v_proj'?"),
        (lora(target_modules=["q_proj", "attn.v_proj"]), "'attn.v_proj' in lora.target_modules", "'self_attn.v_proj'?"),
        (lora(modules_to_save=["norm", "embed_token"]), "'embed_token' in lora.modules_to_save", "'embed_tokens'?"),
        (lora(exclude_modules=["q_proj", "kproj"]), "'kproj' in lora.exclude_modules", "'k_proj'?"),
        (lora(exclude_modules="q_proj"), "'q_proj' in lora.exclude_modules", "such as [q_proj]."),
        (lora(rank_pattern={"k_proj": 2}), "'k_proj' in lora.rank_pattern matches no adapted module", "_proj'?"),
        (lora(alpha_pattern={"v_prj": 2}), "'v_prj' in lora.alpha_pattern", "'v_proj'?"),
        (lora(target_modules=["q_proj"], target_parameters=["up_proj.wieght"]), "'up_proj.w", "'up_proj.weight'?"),
        (lora(target_modules=["q_proj"], layers_to_transform=[0, 1]), "Nothing is adapted in layer 1", "from 0."),
        (lora(use_qalora=True), "lora.use_qalora does nothing", "GPTQ."),
        (args(GRPO, generation_kwargs={"temprature": 2}), "args.generation_kwargs.temprature", "'temperature'?"),
        (args(GRPO, chat_template_kwargs={"enable_thinking": False}), "args.chat_template_kwargs.enable_", "use it."),
        (
            args(completion_only_loss=True) | {"data": {"train": list(map(cases.conversation, cases.TRAIN))}},
            "args.completion_only_loss does nothing",
            "assistant_only_loss.",
        ),
    ],
)
def test_a_name_that_matches_nothing_is_warned_of_with_the_nearest(built, change, beginning, end):
    (warning,) = [each for each in built(change).warnings if "data.chat" not in each]
    assert warning.startswith(beginning)
    assert warning.endswith(end)


def test_names_that_match_are_not_warned_of(built):
    names = {
        "target_modules": ["q_proj", "self_attn.v_proj", "model.layers.0.mlp.up_proj", "k_proj"],
        "exclude_modules": ["k_proj"],
        "rank_pattern": {"[qv]_proj": 2},
        "alpha_pattern": {"^model.layers.0.mlp.up_proj": 2},
        "target_parameters": ["down_proj.weight"],
        "layers_to_transform": 0,
    }
    assert [each for each in built(lora(**names, **ENDS)).warnings if "data.chat" not in each] == []


def test_the_experts_of_a_mixture_are_found_under_their_fused_names(built, tmp_path):
    sizes = {"hidden_size": 16, "moe_intermediate_size": 8, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = Qwen3MoeConfig(vocab_size=320, num_hidden_layers=1, num_experts=2, num_experts_per_tok=1, **sizes)
    Qwen3MoeForCausalLM(config).save_pretrained(tmp_path / "mixture")
    tiny.make_tokenizer().save_pretrained(tmp_path / "mixture")
    trainer = built({"model": str(tmp_path / "mixture")} | lora(target_modules=["gate_proj", "up_proj", "q_porj"]))
    assert [warning.split()[0] for warning in trainer.warnings if "lora." in warning] == ["'q_porj'"]


@pytest.mark.parametrize(
    ("targets", "hint"), [(["v_porj"], "Did you mean 'v_proj'?"), ("v_proj", "Give a list, such as [q_proj].")]
)
def test_a_lora_that_matches_nothing_at_all_fails_with_a_hint(built, targets, hint):
    with pytest.raises(ValueError, match="lora adapts nothing in") as failure:
        built(lora(target_modules=targets))
    assert describe(failure.value).endswith(hint)


def test_an_unknown_option_of_the_tokenizer_is_warned_of(built, model):
    options = {
        "padding_sde": "left",
        "max_length": 8,
        "model_max_length": 64,
        "use_fast": True,
        "image_token": "<|end|>",
    }
    trainer = built({"model": {"name": model, "tokenizer_kwargs": options}})
    assert [warning for warning in trainer.warnings if "tokenizer_kwargs" in warning] == [
        "model.tokenizer_kwargs.padding_sde does nothing: the tokenizer has no such option. "
        "Did you mean 'padding_side'?",
        "model.tokenizer_kwargs.max_length does nothing: the tokenizer has no such option. Set args.max_length.",
    ]


@pytest.fixture
def adding(spec, folders):
    """A spec that adds two tokens to a tokenizer that Transformers 5 has saved with extra special tokens."""
    model = {"name": folders["with extra tokens"], "tokenizer_kwargs": {"additional_special_tokens": ["<a>", "</a>"]}}
    return spec | cases.case(cases.LORA | ENDS, max_steps=2) | {"model": model}


@on_the_cpu
def test_tokens_are_added_to_a_tokenizer_that_has_extra_ones(tmp_path, adding, catalog, expected):
    folder, history = train_rebuilding(tmp_path, adding, catalog)
    tokenizer, before = map(AutoTokenizer.from_pretrained, (folder, adding["model"]["name"]))
    assert tokenizer.encode("<a></a>") == [len(before), len(before) + 1]
    assert tokenizer.extra_special_tokens == [*before.extra_special_tokens, "<a>", "</a>"]
    assert AutoPeftModelForCausalLM.from_pretrained(folder).get_input_embeddings().weight.shape[0] == len(tokenizer)
    assert_same(folder, history, expected(adding))


def test_a_stored_model_with_added_tokens_gets_its_runs_score_again(shared_fleet, adding):
    sweep = shared_fleet(1).submit(adding | {"chunks": 1}).wait(timeout=60)
    assert sweep.evaluate(cases.EVAL)["eval_loss"][0] == sweep.runs[1].metrics["eval_loss"]


@on_the_cpu
def test_a_run_that_began_without_the_tokens_goes_on_without_them_and_says_so(tmp_path, adding, catalog):
    began = Bench(tmp_path, adding | {"model": adding["model"]["name"]}, catalog).build()
    began.step()
    state = began.capture()
    values = state.to_values()
    del values["pins"]["adds_dropped_tokens"]  # As an earlier release wrote it.
    write_values(tmp_path / "state", state.weights, values)
    began.close()

    bench = Bench(tmp_path, adding, catalog)
    bench.build().close()  # A new run of the same sweep leaves its larger model in the worker.
    training = bench.build(read_state(tmp_path / "state"))
    training.step()
    assert "<a>" not in training.trainer.processing_class.get_vocab()
    assert any(
        "The tokens <a>, </a> of additional_special_tokens have not been" in each for each in training.take_warnings()
    )
    training.close()


@on_the_cpu
def test_tokens_are_added_after_an_adapter_with_its_own_embeddings_is_merged(tmp_path, adding, catalog, built):
    name = adding["model"]["name"]
    adapter, _ = train_rebuilding(tmp_path, adding | {"model": name}, catalog, at=())
    merged = AutoPeftModelForCausalLM.from_pretrained(adapter).merge_and_unload()
    size, model = (
        AutoModelForCausalLM.from_pretrained(name).config.vocab_size,
        adding["model"] | {"adapter": str(adapter)},
    )

    trainer = built({"model": model})
    assert len(trainer.processing_class) == size + 2
    for end in ("get_input_embeddings", "get_output_embeddings"):
        weight = getattr(trainer.model, end)().weight
        assert len(weight) == size + 2
        assert weight[:size].equal(getattr(merged, end)().weight)

    going_on = built({"model": model, "lora": None})  # The adapter would not fit a larger model.
    assert len(going_on.processing_class) == size
    assert any("have not been added" in warning for warning in going_on.warnings)
