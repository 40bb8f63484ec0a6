import csv
import gzip
import json
import math
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from lightning_merge import InputWarning, UserError
from lightning_merge.tables.labels import class_key, is_number
from lightning_merge.tables.table import Table
from lightning_merge.tasks.catalog import load_splits
from lightning_merge.tasks.dataset import Dataset
from lightning_merge.tasks.own_tasks import define_task
from lightning_merge.tasks.public.glue import GLUE
from lightning_merge.tasks.text.modality import TEXT
from tests import tiny

ROWS = [
    ("plain", 1.5),
    ('she said "no", twice; then\tleft', -2.0),
    ("n/a", 0.25),
    ("NA", 3.0),
    ("null", 4.0),
    ("two\nlines é", 5.0),
]


def read(path, objective=None):
    task = define_task("mine", TEXT, {"train": str(path)}, ["text"], ["my label"], objective)
    rows = Dataset().read(task, path)
    values = rows.targets[:, 0].tolist()
    labels = [None if math.isnan(value) else task.classes[int(value)] if task.classes else value for value in values]
    return list(zip((text for (text,) in rows.inputs), labels, strict=True))


def typed(content, name="t.csv"):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


def test_every_format_gives_the_same_rows():
    header = ["text", "my label"]
    records = [dict(zip(header, row, strict=True)) for row in ROWS]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), "t.parquet")
    clean = Path(tiny.write_csv("clean.csv", header, ROWS)).read_bytes()
    files = [
        "clean.csv",
        "t.parquet",
        tiny.write_csv("t.tsv", header, ROWS, delimiter="\t"),
        tiny.write_csv("quoted.tsv", header, ROWS, delimiter="\t", quoting=csv.QUOTE_ALL),
        tiny.write_csv(
            "de.csv",
            [" TEXT", "My_Label "],
            [(text, str(value).replace(".", ",")) for text, value in ROWS],
            delimiter=";",
        ),
        typed("".join(json.dumps(record) + "\n\n" for record in records), "t.jsonl"),
        typed(gzip.compress(clean), "T.CSV.GZ"),
        typed(
            b"\xef\xbb\xbfText,\r\nMy export\r\n\r\n" + clean + b",\r\n\r\n" + clean.splitlines(keepends=True)[0],
            "titled.csv",
        ),
    ]
    for file in files:
        assert read(file) == ROWS, file


def test_stray_quotes_in_a_tab_separated_file_swallow_no_rows():
    file = typed('text\tmy label\n"open\ta\nmiddle\tb\nclosed"\ta\n', "t.tsv")
    assert read(file) == [('"open', "a"), ("middle", "b"), ('closed"', "a")]


def test_labels_as_people_write_them():
    assert read(typed("text,my label\na,n\u00e9g\nb,ne\u0301g\nc,pos\n")) == [("a", "nég"), ("b", "nég"), ("c", "pos")]
    assert read(typed("text,my label\na,Good\nb, good \nc,BAD\nd,\n")) == [
        ("a", "Good"),
        ("b", "Good"),
        ("c", "BAD"),
        ("d", None),
    ]
    with pytest.warns(InputWarning, match="1 labels of -1"):
        assert read(typed("text,my label\na,1.0\nb,0\nc,1\nd,-1\n")) == [
            ("a", "1"),
            ("b", "0"),
            ("c", "1"),
            ("d", None),
        ]
    assert read(typed("text,my label\na,1\nb,-1\n"), "number") == [("a", 1.0), ("b", -1.0)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("text,my lable\na,1\n", "Did you mean 'my lable'"),
        ("text,text,my label\na,b,1\n", "2 columns named 'text'"),
        ("text,my label\na,1\nb, c,0\n", "line 3: 3 cells under 2 columns"),
        ("text,my label\na,1\nb\n", "line 3: 1 cells"),
        ('text,my label\na,1\n"b,0\nc,1\n', "line 3: unexpected end"),
        ('text,my label\na,"1,234"\nb,7\n', "line 2.*decimal or thousands"),
        ("text;my label\na;1.5\nb;2,5\n", "one decimal mark"),
        ("text,my label\na,1.5\nb,2.O\n", "line 3: '2.O'"),
        ("text,my label\na,1\nb,0\nc,NA\n", "line 4: 'NA' stands among numbered classes"),
        ("text,my label\na,1\nb,1\n", "1 different labels"),
        ("text,my label\ncafé,1\n".encode("cp1252"), "not UTF-8"),
        ("text,my label\n", "no rows"),
        ("", "is empty"),
    ],
)
def test_what_is_ambiguous_or_broken_is_named(content, message):
    with pytest.raises(UserError, match=message):
        read(typed(content))


def test_own_splits_are_disjoint_and_keep_repeats_together():
    rows = [(f"text {number % 150}", number % 2) for number in range(300)]
    task = define_task("mine", TEXT, {"train": tiny.write_csv("t.csv", ["text", "y"], rows)}, ["text"], ["y"], None)
    splits = [set(rows.inputs) for rows in load_splits(task, None, ["train", "selection", "test"]).values()]
    assert [len(split) for split in splits] == [120, 15, 15]
    assert len(set.union(*splits)) == 150
    tiny.write_csv("t.csv", ["text", "y"], rows[1:])
    with pytest.raises(UserError, match="has changed"):
        load_splits(task, None, ["test"])


def test_official_glue_files_keep_their_quotes():
    qqp = typed(
        'id\tqid1\tqid2\tquestion1\tquestion2\tis_duplicate\n0\t1\t2\t"Is ""it""?"\tb\t1\n1\t2\tbroken\n', "dev.tsv"
    )
    assert GLUE["qqp"].read(GLUE["qqp"].task(), Path(qqp)).inputs == [('"Is ""it""?"', "b")]
    cola = GLUE["cola"].read(GLUE["cola"].task(), Path(typed('gj04\t1\t\t"Yes.\nab\t0\t*\tNo."\n', "dev.tsv")))
    assert (cola.inputs, cola.targets.tolist()) == ([('"Yes.',), ('No."',)], [[1], [0]])


@pytest.mark.data
@pytest.mark.parametrize("name", GLUE)
def test_official_glue_files_give_the_hub_rows(name, real_data):
    task = GLUE[name].task()
    official = GLUE[name].read(task, GLUE[name].find_file("validation", real_data / "glue-original"))
    hub = load_splits(task, real_data, ["test"])["test"].first(len(official))
    assert len(official) == {"mnli": 11, "qqp": 1, "cola": 200}.get(name, 199)
    assert [[text.strip() for text in row] for row in official.inputs] == [
        [text.strip() for text in row] for row in hub.inputs
    ]
    assert official.targets.tolist() == hub.targets.tolist()


def test_glue_downloads_from_the_hub(server, monkeypatch, tmp_path):
    folder, address = server
    monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", address)
    monkeypatch.setattr(
        "huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
    )
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    file = folder / "datasets/nyu-mll/glue/resolve/main/mnli/validation_matched-00000-of-00001.parquet"
    file.parent.mkdir(parents=True)
    pyarrow.parquet.write_table(
        pyarrow.table({"premise": ["a", "b"], "hypothesis": ["c", "d"], "label": [2, -1], "idx": [0, 1]}), file
    )
    rows = load_splits(GLUE["mnli"].task(), None, ["test"])["test"]
    assert (rows.inputs, rows.targets.tolist()) == ([("a", "c")], [[2]])
    with pytest.raises(UserError, match=r"Offline, put train\.tsv.*--data ROOT"):
        load_splits(GLUE["rte"].task(), None, ["test"])


def column(content, wanted="text", name="t.csv"):
    table = Table(typed(content, name), [wanted])
    return [row.error or row.cells[table.wanted[0]] for row in table.every_row()]


def test_the_first_line_that_fits_is_the_header():
    rows = [f"{number},word {number},{'text' if number == 9 else 'mail'}" for number in range(30)]
    assert column("\n".join([",text,type", *rows])) == [f"word {number}" for number in range(30)]
    assert column("text\ncall, text, or email\nfine\nso, so\n") == ["call, text, or email", "fine", "so, so"]
    assert column('text\n"quoted, whole"\n') == ["quoted, whole"]
    assert column("Text\n\nid,text\n1,a\n2,b\n") == ["a", "b"]


def test_only_a_wholly_blank_line_is_no_row():
    assert column("id,text\n1,a\n,\n\n \nid,text\n2,b\n") == ["a", "", "text", "b"]
    assert column('text\na\n""\n\ntext\n') == ["a", "", "text"]
    assert column('{"text": "a"}\n\n{"text": ""}\n', name="t.jsonl") == ["a", ""]


@pytest.mark.parametrize("classes", ["A+ A A- B B-", "1.1 1.10 1.2", "1-2 12", "007 7", "+ - 0", "C C++ C#"])
def test_classes_that_differ_stay_apart(classes):
    rows = [(f"row {number}", name) for number, name in enumerate(classes.split())]
    assert read(tiny.write_csv("t.csv", ["text", "my label"], rows), "classes") == rows


def test_whole_numbers_as_numpy_saves_them():
    assert [class_key(f"{number:.18e}") for number in (1, 0, -1, 2)] == ["1", "0", "-1", "2"]
    assert class_key("1e+01") != "1"


def test_numbered_classes_in_json_stay_as_typed():
    file = typed('{"text": "a", "my label": 1.1}\n{"text": "b", "my label": 1.10}\n', "t.jsonl")
    assert read(file, "classes") == [("a", "1.1"), ("b", "1.10")]


def test_in_a_column_of_minus_one_and_one_both_are_classes():
    assert read(typed("text,my label\na,1\nb,-1\nc,\n")) == [("a", "1"), ("b", "-1"), ("c", None)]


@pytest.mark.parametrize(
    ("content", "name"),
    [('{"text": "a", "my label": ["O", "B-PER"]}\n', "t.jsonl"), ("text,my label\na,\"['O', 'B']\"\n", "t.csv")],
)
def test_lists_are_never_read_as_classes(content, name):
    with pytest.raises(UserError, match="holds a list"):
        define_task("t", TEXT, {"train": typed(content, name)}, ["text"], ["my label"], "classes")


@pytest.mark.parametrize(
    "cell", ["-" + "1" * 2_000_000 + "x", "a" + " " * 2_000_000 + "!", "1." + "0" * 2_000_000 + "x"], ids=len
)
def test_a_long_cell_takes_linear_time(cell):
    """In quadratic time, this would not end for hours."""
    assert not is_number(cell) and class_key(cell) == cell


def test_what_spreadsheets_and_pandas_add():
    expected = [("a", "0"), ("b", "1"), ("c", "1")]
    assert read(typed("id,text,my label\n1,a,0\n2,b,1\n3,c,1\nTotal,,2\n")) == expected
    assert (
        read(typed(json.dumps([{"text": text, "my label": int(y)} for text, y in expected], indent=1), "t.json"))
        == expected
    )
    assert read(typed("text,my label\na,good\nb,good.\nc,ｇｏｏｄ\nd,bad\n")) == [
        *((text, "good") for text in "abc"),
        ("d", "bad"),
    ]
