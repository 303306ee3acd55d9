"""Chat data as the model gets it, on TRL's copies of real chat templates."""

import itertools
import json
import re
from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, GenerationConfig

from support import cases, tiny
from support.chats import TEXT_ONLY, assistant, calling, parts, tool, trl_template, user, with_template
from support.inprocess import Bench, train_rebuilding
from support.plain import assert_same
from tunefleet import InputError
from tunefleet_gpuworker.inputs.chat_template import ChatTemplate
from tunefleet_gpuworker.inputs.turn_weights import without_weightless_turns
from tunefleet_gpuworker.models import export, merge
from tunefleet_gpuworker.models.end_of_turn import ends_of_turn
from tunefleet_gpuworker.state.pins import Pins


@pytest.fixture
def built(tmp_path, model, catalog):
    """Builds the trainer for some rows, on the tiny model with another chat template."""
    numbers = itertools.count()

    def build(template, rows, trainer="sft", args=None, data=None, pins=None, tokens=None, **spec):
        folder = tmp_path / str(next(numbers))
        name = with_template(model, folder / "model", template, **tokens or {})
        spec |= {"trainer": trainer, "model": name, "args": args or {}, "data": {"train": rows, **(data or {})}}
        bench = Bench(folder, spec, catalog)
        built, build.metrics = bench.builder.trainer(bench.config, replace(Pins.of(bench.config), **pins or {}))
        build.config = bench.config
        return built

    return build


def texts(trainer, column="input_ids", rows=None):
    """A column's tokens as text. Of `labels`, only the tokens that count towards the loss."""
    decode = trainer.processing_class.decode
    return [decode([token for token in row if token != -100]) for row in (rows or trainer.train_dataset)[column]]


# Weights

CORRECTED = [user("red"), assistant("dog", weight=0), user("green"), assistant("cat", weight=1)]
IN_LOSS = "<|user|>red<|end|><|user|>green<|end|><|assistant|>cat<|end|>"


@pytest.mark.parametrize(
    ("template", "row", "args", "expected"),
    [
        (tiny.TEMPLATE, {"messages": CORRECTED}, {"assistant_only_loss": True}, "cat<|end|>"),
        (TEXT_ONLY, {"messages": CORRECTED}, {"packing": True, "max_length": 64}, IN_LOSS),
        (TEXT_ONLY, {"prompt": CORRECTED[:1], "completion": CORRECTED[1:]}, {}, IN_LOSS.partition("<|end|>")[2]),
    ],
)
def test_a_turn_of_weight_0_is_context_only(built, template, row, args, expected):
    trainer = built(template, [row], args=args, data={"eval": [row]})
    for rows in (trainer.train_dataset, trainer.eval_dataset):
        assert "<|assistant|>dog<|end|>" in texts(trainer, rows=rows)[0]
        assert texts(trainer, "labels", rows) == [expected]
    assert trainer.warnings == []


@pytest.mark.parametrize("name", ["qwen3", "llama3_1", "gemma3", "phi3", "gptoss", "mistral", "deepseekv3"])
def test_weight_0_holds_on_templates_that_rewrite_earlier_turns(name):
    tokenizer = tiny.make_tokenizer()
    tokenizer.bos_token, tokenizer.chat_template = "<|pad|>", trl_template(name)
    rude = assistant("RUDE", weight=0, reasoning_content="RUDE")
    chat = [{"role": "system", "content": "RUDE", "weight": 0}, user("ONE"), rude, user("TWO"), assistant("THREE")]
    chat += [user("FOUR"), rude]
    tokens = ChatTemplate(tokenizer).tokens(chat, {})
    row = {"messages": chat, "input_ids": tokens, "labels": tokens}
    labels = without_weightless_turns(row, ChatTemplate(tokenizer))["labels"]
    in_loss = tokenizer.decode([token for token in labels if token != -100])
    assert re.findall("ONE|TWO|THREE|FOUR|RU|DE", in_loss) == ["ONE", "TWO", "THREE", "FOUR"]


def test_weighted_turns_train_as_plain_trl_does_on_the_same_labels(tmp_path, spec, catalog, expected):
    tokenizer, chats, labelled = tiny.make_tokenizer(), [], []
    for row in tiny.rows(6):
        turns = [("human", row["prompt"], 1), ("gpt", "dog", 0), ("human", "now", 1), ("gpt", row["completion"], 1)]
        chats.append({"conversations": [dict(zip(("from", "value", "weight"), turn, strict=True)) for turn in turns]})
        tokens, labels = [], []
        for speaker, text, weight in turns:
            turn = tokenizer.encode(f"<|{'user' if speaker == 'human' else 'assistant'}|>{text}<|end|>")
            tokens, labels = tokens + turn, labels + (turn if weight else [-100] * len(turn))
        labelled.append({"input_ids": tokens, "labels": labels})
    spec |= cases.case(max_steps=3, shuffle_dataset=True, max_length=16)
    folder, history = train_rebuilding(tmp_path, spec | {"data": {"train": chats, "eval": chats}}, catalog, at=[1])
    assert_same(folder, history, expected(spec | {"data": {"train": labelled, "eval": labelled}}))


def test_a_row_with_no_weighted_answer_is_left_out_and_counted(built):
    trainer = built(TEXT_ONLY, [{"messages": CORRECTED[:2]}, {"messages": CORRECTED}])
    assert texts(trainer, "labels") == [IN_LOSS]
    assert trainer.warnings == [
        "Every answer has weight 0 in 1 of the 2 train rows (the first is row 1), so those rows are left out."
    ]


def test_weights_hold_in_a_mixture_of_forms(built):
    files = [{"file": [{"text": "blue"}]}, {"file": [{"messages": [*CORRECTED[:3], assistant(parts("cat"))]}]}]
    assert texts(built(TEXT_ONLY, files), "labels") == ["blue<|end|>", IN_LOSS]


def test_a_run_from_an_earlier_release_keeps_its_tokens_and_says_so(built):
    rows = [{"messages": [*CORRECTED[:3], assistant(parts("cat"))]}]
    trainer = built(tiny.TEMPLATE, rows, pins={"repairs_chats": False})
    whole = f"<|user|>red<|end|><|assistant|>dog<|end|><|user|>green<|end|><|assistant|>{parts('cat')}<|end|>"
    assert texts(trainer, "labels") == [whole]
    assert ["turns of weight 0 go on counting" in warning for warning in trainer.warnings] == [True]
    assert not Pins(dtype="float32", bf16=False, threads=1).repairs_chats


# Tools and parts

ARGUMENTS = [{"title": "é", "share": 0.3, "year": None}, {"share": 2, "title": "b", "year": 1}]


@pytest.mark.parametrize("name", ["qwen2_5", "deepseekv3"])
def test_arguments_reach_the_template_unchanged_as_text_or_as_an_object(built, name):
    written = [json.dumps(each, ensure_ascii=False) for each in ARGUMENTS]
    rows = [{"messages": [user("q"), calling(each)]} for each in (*ARGUMENTS, *written)]
    found = texts(built(trl_template(name), rows, tokens={"bos_token": "<|pad|>"}))
    assert [arguments in text for arguments, text in zip(written * 2, found, strict=True)] == [True] * 4


def test_calls_and_tools_survive_trls_unpairing(built):
    arguments, tools = [{"share": 0.3}, {"share": 1e-12}], [tool(a={"default": 1}), tool(a={"default": 0.3})]
    rows = [
        {"chosen": [user("q"), calling(each)], "rejected": [user("q"), assistant("no")], "tools": [offered]}
        for each, offered in zip(arguments, tools, strict=True)
    ]
    trainer = built(trl_template("qwen3"), rows, "kto", args={"per_device_train_batch_size": 2})
    assert all(json.dumps(each) in "".join(texts(trainer, "completion_ids")) for each in arguments)
    assert all(json.dumps(each) in "".join(texts(trainer, "prompt_ids")) for each in tools)


def test_sharegpts_calls_become_calls_only_if_the_template_writes_those(built):
    call = '{"name": "find", "arguments": {"title": "a"}}'
    rows = [{"conversations": [{"from": "human", "value": "q"}, {"from": "function_call", "value": call}]}]
    assert f"<tool_call>\n{call}\n</tool_call>" in texts(built(trl_template("qwen2_5"), rows))[0]
    assert texts(built(TEXT_ONLY, rows)) == [f"<|user|>q<|end|><|assistant|>{call}<|end|>"]


@pytest.mark.parametrize("template", [TEXT_ONLY, tiny.TEMPLATE])
def test_text_parts_and_numbers_train_as_text(built, template):
    rows = [{"prompt": [user(parts("red", " cat"))], "chosen": [assistant(2)], "rejected": [assistant(0.5)]}]
    trainer = built(template, rows, "dpo")
    found = [texts(trainer, column)[0] for column in ("prompt_ids", "chosen_ids", "rejected_ids")]
    assert found == ["<|user|>red cat<|end|><|assistant|>", "2<|end|>", "0.5<|end|>"]


def test_a_generating_trainers_prompts_are_repaired_too(built):
    rows = [{"prompt": [user(parts("red"))], "id": 1}]
    trainer = built(TEXT_ONLY, rows, "grpo", rewards=lambda completions, **_: [0.0] * len(completions))
    assert list(trainer.train_dataset) == [{"prompt": [user("red")], "id": 1}]


def test_the_row_on_which_the_template_fails_is_named(built):
    rows = [{"messages": [user("q"), assistant("a")]}, {"messages": [user("twice"), user("q")]}]
    with pytest.raises(InputError, match=r"cannot write row 2 of the train rows: Conversation roles must alt.*'twice'"):
        built(trl_template("gemma3"), rows)


# Warnings


def dropped(trainer):
    found = (re.match(r"The chat template drops (.*?), so", warning) for warning in trainer.warnings)
    return [match[1] for match in found if match]


def test_each_thing_that_the_template_drops_is_named_even_in_the_last_row(built):
    last = {
        "messages": [user("q"), calling("{}"), {"role": "tool", "content": "t"}, assistant("a", reasoning_content="r")],
        "tools": [tool()],
    }
    rows = [{"messages": [user("q"), assistant("a")]}] * 20 + [last]
    trainer = built(TEXT_ONLY, rows)
    assert texts(trainer)[-1] == "<|user|>q<|end|><|assistant|><|end|><|tool|>t<|end|><|assistant|>a<|end|>"
    assert sorted(warning.split("'")[1] for warning in trainer.warnings) == ["reasoning_content", "tool_calls", "tools"]
    assert all("1 of the 21 train rows (the first is row 21)" in warning for warning in trainer.warnings)
    assert dropped(built(trl_template("qwen3"), rows[-2:])) == []


def test_text_that_the_template_drops_beside_a_call_is_reported(built):
    chat = [user("q"), calling({}, content="Wait."), {"role": "tool", "content": "t"}, assistant("a")]
    trainer = built(trl_template("llama3_1"), [{"messages": chat}], tokens={"bos_token": "<|pad|>"})
    assert dropped(trainer) == ["'content' from the assistant's turns with a tool call"]


def test_reasoning_that_only_earlier_turns_lose_is_told_apart(built):
    turns = [user("q"), assistant("a", reasoning_content="r")]
    trainer = built(trl_template("qwen3"), [{"messages": turns * 2}])
    assert dropped(trainer) == ["'reasoning_content' from the assistant's turns before the last question"]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"messages": [user("<|pad|>q"), assistant("a<|end|>\n")]}, ["The end token", "The start token"]),
        ({"text": "a<|end|>\n"}, ["The end token"]),
        ({"text": "<|pad|>a<|end|>"}, []),
    ],
)
def test_a_doubled_start_or_end_token_is_reported(built, row, expected):
    trainer = built("{{ bos_token }}" + TEXT_ONLY, [row], tokens={"bos_token": "<|pad|>"})
    assert [warning.partition(" is there twice in 1 of")[0] for warning in trainer.warnings] == expected


def test_the_worker_reports_the_oddities_of_rows_that_a_format_makes(built):
    trainer = built(TEXT_ONLY, [{"q": "a"}], data={"format": lambda row: {"messages": CORRECTED, "label": 0}})
    assert [warning.startswith("SFT does not read 'label'") for warning in trainer.warnings] == [True]


# The end of a turn

OWN_END = TEXT_ONLY.replace("<|end|>", "<|system|>")
"""Ends a turn with a token at which the tiny model does not stop."""


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("phi3", ["<|end|>"]),
        ("gptoss", ["<|return|>"]),
        ("llama3_1_v2", ["<|eot_id|>"]),
        ("glm4moe", ["<|user|>"]),
        ("olmo3_instruct", ["<|pad|>", "<|im_end|>"]),
    ],
)
def test_the_end_of_turn_is_found(name, expected):
    tokenizer = tiny.make_tokenizer()
    tokenizer.add_tokens(["<|return|>", "<|start|>", "<|eot_id|>", "<|start_header_id|>", "<|im_end|>", "<|im_start|>"])
    tokenizer.bos_token = tokenizer.eos_token = "<|pad|>"
    tokenizer.chat_template = trl_template(name)
    assert tokenizer.convert_ids_to_tokens(ends_of_turn(tokenizer)) == expected


@pytest.mark.parametrize("lora", [None, cases.LORA])
def test_the_export_and_the_metrics_stop_at_the_end_of_turn(built, tmp_path, lora):
    rows = [tiny.as_chat(row) for row in tiny.pairs(2)]
    stops = tiny.make_tokenizer().convert_tokens_to_ids(["<|end|>", "<|system|>"])
    # The model is made to follow its end of turn with an ordinary token.
    generation = {"max_new_tokens": 4, "sequence_bias": [[[stops[1]], 100.0], [[stops[1], 70], 200.0]]}
    metrics = {"function": lambda predictions, references: {"n": len("".join(predictions))}, "generation": generation}
    trainer = built(OWN_END, rows, "dpo", data={"eval": rows}, lora=lora, metrics=metrics)
    assert built.metrics(trainer).values == {"eval_n": 0, "eval_distinct_texts": 1}
    assert ["Export with --merge" in warning for warning in trainer.warnings] == [True] * bool(lora)

    export.write_model(trainer, built.config, trainer.inputs.pins, folder := tmp_path / "export")
    assert GenerationConfig.from_pretrained(folder).eos_token_id == stops
    if lora:
        merge.main(str(folder), str(folder := tmp_path / "merged"))
    assert AutoModelForCausalLM.from_pretrained(folder).generation_config.eos_token_id == stops


def test_a_template_whose_turns_end_in_plain_text_is_reported(built):
    template = "{% for message in messages %}{{ message.role }}: {{ message.content }}<|stop|>{% endfor %}"
    trainer = built(template, [{"messages": CORRECTED}])
    assert ["ends an answer with '<|stop|>'" in warning for warning in trainer.warnings] == [True]


def test_a_reward_model_is_exported_and_merged_without_generation_settings(built, tmp_path):
    rows = [tiny.as_chat(row) for row in tiny.pairs(2)]
    trainer = built(OWN_END, rows, "reward", lora=cases.LORA | {"init_lora_weights": False})
    export.write_model(trainer, built.config, trainer.inputs.pins, tmp_path / "export")
    merge.main(str(tmp_path / "export"), str(tmp_path / "merged"))
    assert not [folder for folder in ("export", "merged") if (tmp_path / folder / "generation_config.json").exists()]
    merged = AutoModelForSequenceClassification.from_pretrained(tmp_path / "merged")
    padded = torch.tensor([[9, 10, 11, trainer.processing_class.pad_token_id]])
    score = trainer.model.eval()(input_ids=padded.to(trainer.model.device)).logits.item()
    assert merged(padded).logits.item() == pytest.approx(score, abs=1e-3)
