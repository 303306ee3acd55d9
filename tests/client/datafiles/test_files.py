"""A file gives the same rows however it was saved."""

import csv
import datetime
import gzip
import io
import json

import openpyxl
import pandas
import pytest
from typer.testing import CliRunner

from tunefleet import InputError
from tunefleet.cli import app
from tunefleet.datafiles import read_file
from tunefleet.datafiles.base import Reading

ROWS = [
    {"id": "0042", "prompt": 'Say "café", twice; then stop', "completion": "Größe: 1,234.50 € – très bien"},  # noqa: RUF001
    {"id": "7", "prompt": "two\nlines", "completion": "NA"},
    {"id": "8", "prompt": "text", "completion": "2026-01-31"},
    {"id": "9", "prompt": " padded ", "completion": "TRUE"},
]
HEADER = list(ROWS[0])
CELLS = [list(row.values()) for row in ROWS]


def table(records=(HEADER, *CELLS), **options):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n"} | options).writerows(records)
    return text.getvalue()


def workbook(*sheets):
    book, file = openpyxl.Workbook(), io.BytesIO()
    book.remove(book.active)
    for records in sheets:
        sheet = book.create_sheet()
        for record in records:
            sheet.append(record)
    book.save(file)
    return file.getvalue()


def typed_workbook():
    """As Excel stores what was typed: numbers, dates and booleans, with formats that show them as they were."""
    records = [[int(id), prompt, answer] for id, prompt, answer in CELLS]
    records[2][2], records[3][2] = datetime.datetime(2026, 1, 31), True
    book, file = openpyxl.load_workbook(io.BytesIO(workbook([HEADER, *records]))), io.BytesIO()
    book.active["A2"].number_format = "0000"
    book.save(file)
    return file.getvalue()


LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
SAVED = {
    "clean.csv": table(),
    "tabs.tsv": table(delimiter="\t"),
    "tabs.csv": table(delimiter="\t"),
    "commas.tsv": table(),
    "semicolons.csv": table(delimiter=";"),
    "bars.csv": table(delimiter="|"),
    "all quoted.csv": table(quoting=csv.QUOTE_ALL),
    "space after commas.csv": table(quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "windows line ends.csv": table().replace("\n", "\r\n"),
    "mac line ends.csv": table().replace("\n", "\r"),
    "no last line end.csv": table().rstrip("\n"),
    "byte-order mark.csv": table().encode("utf-8-sig"),
    "utf-16.csv": table().encode("utf-16"),
    "cp1252.csv": table(delimiter=";").encode("cp1252"),
    "unicode text.txt": table(delimiter="\t").encode("utf-16"),
    "UPPER CASE.CSV": table([[name.upper() for name in HEADER], *CELLS]),
    "title case.csv": table([[f" {name.title()} " for name in HEADER], *CELLS]),
    "empty rows.csv": table([[], HEADER, ["", "", ""], *CELLS[:2], [], *CELLS[2:], ["", "", ""]]),
    "empty columns.csv": table([["", *record, "", ""] for record in (HEADER, *CELLS)]),
    "sep line.csv": "sep=;\n" + table(delimiter=";"),
    "title.csv": table([["Orders, January", "", ""], ["Exported by", "Kim"], [], HEADER, *CELLS]),
    "title and semicolons.csv": "Orders, January, draft\n\n" + table(delimiter=";"),
    "two files in one.csv": table([HEADER, *CELLS[:2], HEADER, *CELLS[2:]]),
    "pandas index.csv": pandas.DataFrame(ROWS).to_csv(),
    "packed.csv.gz": gzip.compress(table().encode("utf-8-sig")),
    "clean.jsonl": LINES,
    "lines.json": LINES,
    "windows.jsonl": LINES.replace("}\n", "}\r\n\r\n").encode("utf-8-sig"),
    "utf-16.jsonl": LINES.encode("utf-16"),
    "upper case.jsonl": "\n".join(json.dumps({key.upper(): row[key] for key in row}) for row in ROWS),
    "packed.jsonl.gz": gzip.compress(LINES.encode()),
    "array.json": json.dumps(ROWS, indent=2),
    "array.jsonl": json.dumps(ROWS),
    "indented.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "under a key.json": json.dumps({"version": 1, "data": ROWS}),
    "by column.json": pandas.DataFrame(ROWS).to_json(),
    "clean.parquet": pandas.DataFrame(ROWS, index=[5, 3, 9, 1]).to_parquet(),
    "clean.xlsx": workbook([HEADER, *CELLS]),
    "typed.xlsx": typed_workbook(),
    "title.xlsx": workbook([["Orders"], [], [None, *HEADER], *([None, *cells] for cells in CELLS)]),
    "notes first.xlsx": workbook([["Read me", "first"], ["a", "b"]], [HEADER, *CELLS]),
}


@pytest.fixture
def data(tmp_path, monkeypatch):
    """The rows and the warnings of `tunefleet data` for files by their names."""
    monkeypatch.chdir(tmp_path)

    def run(files, *options, names=None):
        for name, content in files.items():
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        result = CliRunner().invoke(app, ["data", *(names or files), *options], catch_exceptions=False)
        return [json.loads(line) for line in result.stdout.split("\n")[:-1]], result.stderr

    return run


@pytest.mark.parametrize("name", SAVED)
def test_a_file_gives_the_clean_files_rows(data, name):
    assert data({name: SAVED[name]})[0] == ROWS


@pytest.mark.parametrize("header", ["question;answer", "QUESTION;Answer"])
def test_a_header_of_the_users_own_is_found_under_a_title(data, header):
    rows, said = data(
        {"a.csv": f"Quiz, round 1\n{header}\nwhy, then?;so\n"}, "--trainer=grpo", "--column=prompt=question"
    )
    assert rows == [{"prompt": "why, then?", "answer": "so"}]
    assert "the header is taken to be line 2" in said


def test_several_files_and_patterns_are_read_in_order(data):
    files = {
        "part-1.csv": table([HEADER, CELLS[0]]),
        "part-2.csv": table([HEADER, CELLS[1]]),
        "z.json": json.dumps(ROWS[2:]),
    }
    assert data(files, names=["part-*.csv", "z.json"])[0] == ROWS


def test_text_files_and_single_columns_keep_their_commas(data):
    rows = [{"text": "one, two"}, {"text": "three, four"}]
    assert data({"a.txt": "one, two\n\nthree, four"})[0] == rows
    assert data({"a.csv": "text\none, two\nthree, four\n"})[0] == rows


def test_a_header_of_unknown_names_is_not_taken_for_a_title(tmp_path):
    (path := tmp_path / "a.csv").write_text("question;answer\n" + "What is 0?;Well, it is 0\n" * 3)
    assert [row for _, row in read_file(path, Reading())] == [{"question": "What is 0?", "answer": "Well, it is 0"}] * 3
    path.write_text("question,answer,\n" + "a,b,note\n" * 3)
    with pytest.raises(InputError, match="line 2: this row is broken: its cell 3 has no column"):
        list(read_file(path, Reading()))


def test_quotes_in_a_plain_tsv_are_text(data):
    rows, _ = data({"b.tsv": 'prompt\tcompletion\na\t"It was late\nb\tfine\nc\tit is 5"\n'})
    assert [row["completion"] for row in rows] == ['"It was late', "fine", 'it is 5"']
    assert data({"a.tsv": 'prompt\tcompletion\n"Hi" he said\t"open\nb\tc\n'})[0] == [
        {"prompt": '"Hi" he said', "completion": '"open'},
        {"prompt": "b", "completion": "c"},
    ]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Это простой пример текста на русском языке", "cp1251"),
        ("これは日本語の文章です。", "cp932"),
        ("Le café ferme très tard le samedi, après la fête", "cp1252"),
    ],
)
def test_a_letter_late_in_a_long_file_decides_its_encoding(data, text, encoding):
    content = "text\n" + ("plain words " * 100 + "\n") * 2000 + f"{text}\n" * 3
    rows, said = data({"a.csv": content.encode(encoding)})
    assert rows[-1] == {"text": text}
    assert "was read as" in said


def test_an_empty_answer_is_kept_and_warned_of(data):
    rows, said = data({"a.csv": "prompt,completion\na,b\nTotal,\n"})
    assert len(rows) == 2
    assert "'completion' is empty in 1 of the rows, which are kept. The first is a.csv, line 3." in said


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            "a.csv",
            "prompt,completion,id\na,b,1\nc,d\n",
            "a.csv, line 3: this row is broken: it has only 2 of its cells",
        ),
        ("a.csv", "title\n\nprompt,completion\na,b\nc, too,d\n", "a.csv, line 5: this row is broken"),
        ("a.tsv", '"prompt"\t"completion"\n"a"\t"b\n"c"\t"d"\n', "a.tsv, line 2: this row is broken"),
        ("a.csv", "prompt,completion,prompt\na,b,c\n", "the header has 'prompt' twice"),
        ("a.csv", "a,b\nc,d\n", "as in --column prompt=question --column completion=answer"),
        ("a.json", '[\n{"text": "a"},\n{"text": null}\n]', "a.json, line 3: 'text' has no value"),
        ("a.json", '[\n{"text": "a"},\n{"text": "b"}', "a.json, line 3: this is not valid JSON"),
        ("a.json", '{"train": [{"text": "a"}], "test": [{"text": "b"}]}', "rows under 'train' and 'test'"),
        ("a.jsonl", '{"conversations": [{"from": "cat", "value": "a"}]}', "a turn from 'cat'"),
        ("a.xlsx", "prompt,completion", "cannot be read as a workbook"),
        ("a.csv.gz", gzip.compress(table().encode())[:-12], "Compressed file ended"),
    ],
)
def test_a_broken_file_is_refused_with_its_line(data, name, content, message):
    with pytest.raises(InputError) as raised:
        data({name: content})
    assert message in str(raised.value)
