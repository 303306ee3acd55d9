"""The built-in metrics equal their libraries', with all the references of a prompt taken together."""

import random

import numpy
import pytest
import sacrebleu
from rouge_score.rouge_scorer import RougeScorer

from support import cases, tiny
from support.inprocess import Bench, run_config
from tunefleet_common.errors import InputError, SpecError
from tunefleet_common.spec.config import Metrics
from tunefleet_common.spec.functions import Function
from tunefleet_common.spec.strict import digest
from tunefleet_common.statistics.formulas import scores_from
from tunefleet_common.store import FolderStore
from tunefleet_gpuworker.run.builtin_metrics import statistics_of
from tunefleet_gpuworker.run.text_generation import TextGeneration

ALL = ["bleu", "chrf", "rouge_l", "exact_match"]


def from_libraries(texts, references):
    most = max(map(len, references))
    streams = [[each[number] if number < len(each) else None for each in references] for number in range(most)]
    pairs, rouge = list(zip(texts, references, strict=True)), RougeScorer(["rougeL"])
    return {
        "bleu": sacrebleu.corpus_bleu(texts, streams).score,
        "chrf": sacrebleu.corpus_chrf(texts, streams).score,
        "rouge_l": numpy.mean([rouge.score_multi(own, text)["rougeL"].fmeasure for text, own in pairs]),
        "exact_match": numpy.mean([text.strip() in [each.strip() for each in own] for text, own in pairs]),
    }


def test_each_resample_of_the_rows_scores_as_under_the_libraries():
    """Small resamples of short texts reach BLEU's smoothing, its zeros and its brevity penalty."""
    chance = random.Random(0)

    def phrase(shortest):
        return " ".join(chance.choices(tiny.WORDS[:4], k=chance.randint(shortest, 7)))

    references = [[phrase(1) for _ in range(chance.randint(1, 3))] for _ in range(12)]
    texts = ["", "zzz", references[2][-1], *(phrase(1) for _ in range(9))]
    resamples = [[row] for row in range(12)] + [chance.choices(range(12), k=3) for _ in range(30)] + [list(range(12))]
    counts = numpy.array([numpy.bincount(rows, minlength=12) for rows in resamples])
    expected = [from_libraries([texts[row] for row in rows], [references[row] for row in rows]) for rows in resamples]
    for name in ALL:
        statistics = statistics_of(name, texts, references)
        scores = scores_from(statistics.formula, counts @ numpy.array(statistics.values))
        assert scores.tolist() == pytest.approx([each[name] for each in expected]), name
        assert numpy.isnan(scores_from(statistics.formula, numpy.zeros(len(statistics.values[0]))))


def count_rows(predictions, references):
    return {"rows": len(predictions)}


@pytest.fixture
def answering(monkeypatch):
    """Has the model answer with `answer(prompt)`, and returns the prompts that it is asked."""

    def patch(answer):
        asked = []

        def generate(_, writer, rows, **options):
            asked.extend(row["prompt"] for row in rows)
            return [answer(row["prompt"]) for row in rows]

        monkeypatch.setattr(TextGeneration, "__call__", generate)
        return asked

    return patch


def trained(folder, spec, catalog, rows, metrics):
    case = cases.case(data={"eval": rows}, max_steps=1)
    training = Bench(folder, spec | case | {"metrics": metrics}, catalog).build()
    training.step()
    training.evaluate()
    return training


def test_a_prompt_is_generated_once_and_counts_once_with_all_its_references(tmp_path, spec, catalog, answering):
    references = {"a:": [" red cat runs here now", " blue dog"], "b:": [" green bird sings there now"]}
    rows = [
        {"prompt": "a:", "completion": " red cat runs here now"},
        {"prompt": "b:", "completion": references["b:"][0]},
    ]
    rows += [{"prompt": "a:", "completion": " blue dog"}]
    answers = {"a:": "blue dog", "b:": "green bird sings there"}
    asked = answering(answers.get)
    training = trained(tmp_path, spec, catalog, rows, {"builtin": ALL, "function": count_rows})
    values, predictions = training.take_rows()[-1].values, training.take_predictions()
    expected = from_libraries(list(answers.values()), list(references.values()))
    assert {name: values[f"eval_{name}"] for name in ALL} == pytest.approx(expected)
    assert (asked, values["eval_distinct_texts"], values["eval_rows"]) == (["a:", "b:"], 2, 3)
    assert predictions.function_metrics == ["eval_rows"]
    assert predictions.texts == [answers[row["prompt"]] for row in rows]
    assert predictions.statistics["eval_exact_match"].values == [[1, 1], [0, 1], [0, 0]]


def best_of_several(predictions, references):
    return {
        "hits": sum(any(text == each for each in right) for text, right in zip(predictions, references, strict=True))
    }


def test_a_list_of_references_is_a_list_for_a_function_and_a_text_for_a_reader(tmp_path, spec, catalog, answering):
    rows = [{"prompt": "a:", "reference": ["red cat", "blue dog"]}, {"prompt": "b:", "reference": ["bird"]}]
    answering(lambda _: "blue dog")
    case = cases.grpo_case(max_steps=1) | {"trainer": "grpo"}
    case["data"]["eval"], case["metrics"] = rows, {"builtin": ["exact_match"], "function": best_of_several}
    training = Bench(tmp_path, spec | case, catalog).build()
    training.step()
    training.evaluate()
    logged, shown = training.take_rows()[-1], ["red cat | blue dog", "bird"]
    assert (logged.values["eval_hits"], logged.values["eval_exact_match"]) == (1, 0.5)
    assert (training.take_predictions().references, [each.reference for each in logged.samples]) == (shown, shown)


@pytest.mark.parametrize(("answers", "is_warned"), [(20, True), (2, False)])
def test_few_distinct_texts_get_a_warning_unless_few_are_right(tmp_path, spec, catalog, answering, answers, is_warned):
    rows = [{"prompt": f"{number}:", "completion": f" {number % answers}"} for number in range(20)]
    answering(lambda prompt: str(int(prompt[:-1]) % 2))
    training = trained(tmp_path, spec, catalog, rows, {"builtin": ["exact_match"]})
    assert any("distinct texts for the 20 eval prompts" in each for each in training.take_warnings()) == is_warned


def test_rows_without_references_are_refused_before_training(tmp_path, spec, catalog):
    case = cases.grpo_case() | {"trainer": "grpo", "metrics": {"builtin": ["bleu"]}}
    case["data"]["eval"] = [{"prompt": "a:"}, {"prompt": "b:"}]
    with pytest.raises(InputError, match="no eval row has one"):
        Bench(tmp_path, spec | case, catalog).build()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"metrics": {"builtin": ["blue"]}}, "bleu"),
        ({"metrics": {"builtin": []}}, "give a function, or builtin"),
        ({"metrics": {"builtin": ["bleu"]}, "objective": {"eval_chrf": "max"}}, "no run logs this"),
    ],
)
def test_a_wrong_spec_is_refused(tmp_path, spec, catalog, changes, message):
    with pytest.raises(SpecError, match=message):
        run_config(FolderStore(tmp_path), spec | changes, catalog)


def test_a_spec_with_only_a_function_keeps_its_digest():
    assert digest(Metrics(function=Function(call="a:b"))) == digest({"function": {"call": "a:b"}})
