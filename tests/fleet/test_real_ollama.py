"""Exports under a real Ollama. `make test-ollama` runs these."""

import os
import subprocess

import httpx2
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from support import tiny
from support.chat_templates import CHATS, tokenizer_with
from support.fleets import free_port, wait_until
from support.programs import program
from tunefleet_gpuworker.models.ollama import prepare

pytestmark = pytest.mark.ollama

ROUNDING = 0.05
"""In logits. Ollama has the weights and the attention's cache in 16 bits."""
SYSTEM = {"role": "system", "content": "You take orders in a café."}
TURN = [{"role": "user", "content": "One tea."}, {"role": "assistant", "content": "Order: 1 x tea. Anything else?"}]
QUESTIONS = [
    ([], "Two lattes, please."),
    ([], "I'd like 3 muffins."),
    ([], "Could I have one mocha?"),
    ([], "What's the capital of France?"),
    ([], "What is 12 + 30?"),
    ([], 'Say "good morning" (in Spanish).'),
    ([SYSTEM], "Four scones."),
    ([SYSTEM], "Do you have crème brûlée?"),
    (TURN, "And two bagels."),
    ([SYSTEM, *TURN], "Yes:\n- 1 cookie"),
]


class Ollama:
    def __init__(self, folder):
        host = f"127.0.0.1:{free_port()}"
        own = {
            "OLLAMA_HOST": host,
            "OLLAMA_MODELS": str(folder / "models"),
            "OLLAMA_NO_CLOUD": "1",
            "HOME": str(folder),
        }
        self.env = os.environ | own | {"NO_PROXY": "127.0.0.1", "CUDA_VISIBLE_DEVICES": ""}
        self.http = httpx2.Client(base_url=f"http://{host}", timeout=300, trust_env=False)

    def run(self, *arguments, **options):
        return subprocess.run([program("ollama"), *arguments], env=self.env, capture_output=True, text=True, **options)

    def create(self, name, folder):
        result = self.run("create", name, cwd=folder)
        assert result.returncode == 0, result.stderr

    def chat(self, name, messages, **more):
        request = {
            "model": name,
            "messages": messages,
            "stream": False,
            "options": {"num_thread": 1, "num_predict": 80},
        }
        return self.http.post("/api/chat", json=request | more).raise_for_status().json()

    def prompt(self, name, messages):
        return self.chat(name, messages, _debug_render_only=True)["_debug_info"]["rendered_template"]


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    ollama = Ollama(folder := tmp_path_factory.mktemp("ollama"))
    with (folder / "log").open("w") as log:
        server = subprocess.Popen([program("ollama"), "serve"], env=ollama.env, stdout=log, stderr=log)
    try:
        wait_until(lambda: ollama.run("list").returncode == 0)
        yield ollama
    finally:
        server.terminate()
        server.wait(60)


@pytest.mark.parametrize("name", ["tiny", "quoting", "qwen2_5", "llama3", "phi3", "gemma3"])
def test_ollama_writes_the_prompts_that_the_chat_template_does(ollama, tmp_path, name):
    tokenizer = tokenizer_with(name, adds_bos=name in ("tiny", "llama3"))
    model = AutoModelForCausalLM.from_pretrained(tiny.make_model(tmp_path))
    model.resize_token_embeddings(len(tokenizer))
    for part in (model, tokenizer, GenerationConfig(eos_token_id=tokenizer.eos_token_id)):
        part.save_pretrained(tmp_path)
    (tmp_path / "tunefleet.json").write_text('{"model": {}}')
    prepare(tmp_path)
    ollama.create(name, tmp_path)
    for chat in CHATS:
        text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        assert ("<bos>" if name == "llama3" else "") + ollama.prompt(name, chat) == text
        counted = ollama.chat(name, chat, options={"num_predict": 1, "num_thread": 1})["prompt_eval_count"]
        assert counted == len(tokenizer(text, add_special_tokens=False)["input_ids"])


def orders():
    for count, word in enumerate(["One", "Two", "Three", "Four"], 1):
        for item in ("latte", "tea", "muffin", "scone", "bagel", "espresso"):
            question, answer = f"{word} {item}{'s' * (count > 1)}, please.", f"Order: {count} x {item}. Anything else?"
            yield tiny.as_chat({"prompt": question, "completion": answer})


def lead_of_other_tokens(model, tokenizer, inputs, answer):
    """The most by which, in Transformers, another token's logit beats that of a token of the answer."""
    tokens = torch.tensor([*tokenizer(answer)["input_ids"], tokenizer.eos_token_id])
    logits = model(torch.cat([inputs["input_ids"][0], tokens])[None]).logits[0, -len(tokens) - 1 : -1]
    return (logits.max(dim=1).values - logits[range(len(tokens)), tokens]).max().item()


def test_a_fine_tuned_smollm2_answers_as_in_transformers_and_stops(ollama, new_fleet, tmp_path):
    spec = {"name": "cafe", "trainer": "sft", "model": "HuggingFaceTB/SmolLM2-135M-Instruct", "chunks": 1}
    args = {"learning_rate": 1e-3, "max_steps": 24, "per_device_train_batch_size": 2, "gradient_checkpointing": False}
    spec |= {"data": {"train": list(orders())}, "lora": {"r": 8, "target_modules": "all-linear"}, "args": args}
    fleet = new_fleet()
    fleet.submit(spec | {"trackers": []}).wait()
    fleet.cli("down")
    fleet.cli("export", "cafe", "--format", "ollama", "--to", tmp_path / "first")
    assert "plain text" not in (tmp_path / "first/README.md").read_text()
    ollama.create("cafe", folder := (tmp_path / "first").rename(tmp_path / "moved"))
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    answers = []
    for earlier, question in QUESTIONS:
        chat = [*earlier, {"role": "user", "content": question}]
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        length, answer = inputs["input_ids"].shape[1], ollama.chat("cafe", chat)
        expected = tokenizer.decode(model.generate(**inputs, max_new_tokens=80)[0, length:], skip_special_tokens=True)
        answers.append(answer["message"]["content"])
        print(repr(answers[-1]), repr(expected), sep="\n")
        assert (answer["prompt_eval_count"], answer["done_reason"]) == (length, "stop")
        assert answers[-1] == expected or lead_of_other_tokens(model, tokenizer, inputs, answers[-1]) < ROUNDING
    assert answers[0].startswith("Order: ")
