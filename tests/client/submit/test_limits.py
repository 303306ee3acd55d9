"""Input past a limit is refused with that limit's name, and input below it is taken."""

import gzip
import itertools
import json

import pytest

from tunefleet import InputError, choice
from tunefleet.datafiles import spool, unpack_limits
from tunefleet.submit.spec_file import load_spec
from tunefleet.submit.staging import stage
from tunefleet_common import limits
from tunefleet_common.spec.plan import make_plan

HEAD = "trainer: sft\nmodel: some/model\ndata:\n  train: rows.csv\n"
SPEC = {"trainer": "sft", "model": "some/model", "data": {"train": [{"text": "a"}]}}


@pytest.fixture
def plan(tmp_path, catalog, monkeypatch):
    """Takes a spec as a dict, or as the text of `file`."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rows.csv").write_text("prompt,completion\na,b\n")

    def make(spec, *overrides, file="menu.yaml"):
        if isinstance(spec, str):
            (tmp_path / file).write_text(spec)
        with stage(load_spec(spec if isinstance(spec, dict) else file, overrides), catalog) as staged:
            return make_plan(staged.spec, catalog)

    return make


def refusal(call, *arguments, **options):
    with pytest.raises(InputError) as raised:
        call(*arguments, **options)
    assert len(str(raised.value)) < 50_000
    return str(raised.value)


def doubling_aliases(levels, merge=False):
    wrap = "{{<<: [*a{0}, *a{0}], k{0}: *a{0}}}" if merge else "[*a{0}, *a{0}]"
    return "a0: &a0 {x: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {wrap.format(n)}\n" for n in range(levels))


SPECS = {
    "long": (lambda: f"# {'x' * limits.MAX_SPEC_BYTES}", "larger than the limit of 4 MiB"),
    "aliases": (lambda: doubling_aliases(40), "with each alias written out"),
    "merged aliases": (lambda: doubling_aliases(20, merge=True), "with each alias written out"),
    "an alias of itself": (lambda: "args: &a {run_name: *a}", "or it contains itself"),
    "nested": (lambda: f"args: {'[' * 60}{']' * 60}", "limit of 50 levels"),
    "nested past the stack": (lambda: f"args: {'[' * 1000}{']' * 1000}", "limit of 50 levels"),
    "a huge number": (lambda: f"args: {{seed: {1 << 65}}}", "past the limit of 2^64"),
    "no finite number": (lambda: "args: {learning_rate: .inf}", "not a finite number"),
    "a NUL": (lambda: r'args: {run_name: "a\0"}', "has a NUL"),
    "chunks": (lambda: f"chunks: {limits.MAX_CHUNKS + 1}", "the limit is 1,000,000"),
    "trials": (lambda: "search: {method: random, trials: 20001}", "makes 20,001 runs, and the limit is 20,000"),
    "a long name": (lambda: f"name: {'n' * 101}", "1 to 100 printable characters"),
    "many faults": (lambda: "args:\n" + "".join(f"  key{n}: 1\n" for n in range(300)), "more faults than these 100"),
    "large runs": (
        lambda: f"args: {{run_name: {'x' * 100_000}, seed: {{choice: {list(range(2000))}}}}}",
        "larger than the limit of 128 MiB",
    ),
}


@pytest.mark.parametrize("case", SPECS)
def test_a_spec_past_a_limit_is_refused(plan, case):
    text, message = SPECS[case]
    assert message in refusal(plan, f"{HEAD}{text()}\n")


def test_other_ways_to_give_a_spec_have_the_same_limits(plan):
    circle = {}
    circle["again"] = circle
    assert "contains itself" in refusal(plan, SPEC | {"args": circle})
    assert "limit of 50 levels" in refusal(plan, "[" * 100_000, file="menu.json")
    assert "limit of 50 levels" in refusal(plan, HEAD, f"args.{'a.' * 60}b=1")
    assert "at most 1,000 times" in refusal(plan, HEAD, *["args.seed=1"] * 1001)


def test_a_large_ordinary_spec_is_taken(plan):
    shared = "lora: &lora {r: 8}\nconfigs:\n" + "".join(f"- {{lora: *lora, args: {{seed: {n}}}}}\n" for n in range(200))
    assert len(plan(HEAD + shared).runs) == 200
    grid = {"seed": choice(*range(40)), "max_steps": choice(*range(1, 26))}
    assert len(plan(SPEC | {"args": grid}).runs) == 1000


def with_data(rows):
    return SPEC | {"data": {"train": rows}}


def too_long():
    return "x" * (limits.MAX_ROW_BYTES + 1)


FILES = {
    "long.jsonl": (lambda: json.dumps({"text": too_long()}), "1: this row is larger than the limit of 32 MiB"),
    "long.csv": (lambda: f"text\na\n{too_long()}\n", "line 3: this row is larger than the limit of 32 MiB"),
    "open quote.csv": (lambda: 'text,id\na,1\n"b,2\n' + f"{'y' * 9999},3\n" * 3500, "line 3: this row is larger"),
    "deep.jsonl": (lambda: f'{{"text": "a", "more": {"[" * 60}{"]" * 60}}}', "limit of 50 levels"),
    "deeper.json": (lambda: "[" * 100_000, "limit of 50 levels"),
    "wide.csv": (lambda: "text" + ",a" * limits.MAX_COLUMNS, "20,001 cells, and the limit is 20,000"),
}


@pytest.mark.parametrize("name", FILES)
def test_a_row_past_a_limit_is_refused_with_its_line(plan, tmp_path, name):
    text, message = FILES[name]
    (tmp_path / name).write_text(text())
    assert message in refusal(plan, with_data(name))


def test_a_row_of_a_million_characters_is_taken(plan, tmp_path):
    (tmp_path / "book.csv").write_text(f"text,id\n{'word ' * 200_000},1\n")
    assert plan(with_data("book.csv")).runs[0].data.train.name == "book.csv"


def test_rows_from_python_may_not_be_endless(plan):
    assert "row 1: this row is larger" in refusal(plan, with_data([{"text": itertools.repeat("x" * 9999)}]))


def test_data_past_the_upload_limit_is_refused_before_it_is_read(plan, tmp_path, monkeypatch):
    with (tmp_path / "huge.jsonl").open("wb") as sparse:
        sparse.truncate(limits.MAX_UPLOAD_BYTES + 1)
    assert "limit of 64 GiB for an upload" in refusal(plan, with_data("huge.jsonl"))
    monkeypatch.setattr(spool, "MAX_UPLOAD_BYTES", 1 << 20)
    assert "for an upload" in refusal(plan, with_data(itertools.repeat({"text": "x" * 9999})))


def test_a_file_that_unpacks_beyond_reason_is_refused(plan, tmp_path, monkeypatch):
    monkeypatch.setattr(unpack_limits, "ANY_PACKING_BYTES", 1 << 20)
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress(b"a\n" * (32 << 20)))
    assert "unpacks to more than 200 times its size" in refusal(plan, with_data("a.txt.gz"))
