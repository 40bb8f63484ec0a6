"""Workbooks, and tables in memory, give what the same rows in a plain file give."""

import datetime
import json
from pathlib import Path

import datasets
import openpyxl
import pandas as pd
import pytest

from lightning_merge import UserError, evaluate, finetune, load, predict
from lightning_merge.tables.lists import parse_nested
from lightning_merge.tables.table import Table
from lightning_merge.tasks.kinds.span import Span
from lightning_merge.tasks.text.modality import TEXT
from tests import tiny
from tests.heads.conftest import TAGS


def workbook(**sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save("t.xlsx")
    return "t.xlsx"


def test_a_workbook_with_a_title_notes_and_gaps():
    rows = [
        ["Results"],
        [],
        [None, "Text ", "label", "when"],
        [None, "good", 1, datetime.date(2024, 5, 6)],
        [],
        [None, 12, 0.1, None, "a note"],
    ]
    table = Table(workbook(about=[["made by", "us"]], data=rows), ["text", "label", "when"])
    assert [(row.line, [row.cells[index] for index in table.wanted]) for row in table] == [
        (4, ["good", "1", "2024-05-06"]),
        (6, ["12", "0.1", ""]),
    ]


def test_workbooks_that_cannot_be_read_say_why():
    with pytest.raises(UserError, match="on 2 sheets: train, test"):
        Table(workbook(train=[["text"], ["a"]], test=[["text"], ["b"]]), ["text"])
    with pytest.raises(UserError, match=r"'label'.*Choose from: text, y"):
        Table(workbook(data=[["text", "y"], ["a", 1]]), ["text", "label"])
    Path("t.xlsx").write_text("text\na\n")
    with pytest.raises(UserError, match=r"not an \.xlsx workbook"):
        Table("t.xlsx", ["text"])


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("""['a', "it's"]""", ["a", "it's"]),
        ("['a' 'b'\n 'c']", ["a", "b", "c"]),
        ("[0 1. 2]", [0, 1, 2]),
        (
            "{'text': array(['a'], dtype=object), 'answer_start': array([3], dtype=int32)}",
            {"text": ["a"], "answer_start": [3]},
        ),
        ("[sic] he said", None),
        ("[" * 100_000, None),
    ],
    ids=lambda value: str(value)[:20],
)
def test_lists_as_people_save_them(cell, expected):
    assert parse_nested(cell) == expected


@pytest.mark.parametrize(("said", "start"), [(8, 8), ("8", 8), (8.0, 8), (None, 0)])
def test_an_answers_start_as_people_save_it(said, start):
    row = {"question": "who", "context": "cat and cat", "answers": {"text": "cat", "answer_start": said}}
    Path("t.jsonl").write_text(json.dumps(row))
    table, task = Table("t.jsonl", list(row)), Span("qa", TEXT, ("question", "context"), ("answers",))
    [(line, (*inputs, cell), *_)] = table
    assert task.parse_targets(table, [inputs], [[(line, cell)]]).tolist() == [[start, start + 3]]


@pytest.mark.filterwarnings("ignore:.*too near zero")
def test_a_data_frame_and_a_dataset(foreign, files):
    def score(task, table):
        return evaluate(foreign["experts"][task], files={task: table}, bootstrap=0)["mean_score"]

    frame = pd.read_json(files["mood"], lines=True)
    frame.to_excel("t.xlsx")
    assert score("mood", frame) == score("mood", "t.xlsx") == score("mood", files["mood"])
    words = pd.read_json(files["ner"], lines=True)
    features = {
        "tokens": datasets.List(datasets.Value("string")),
        "ner_tags": datasets.List(datasets.ClassLabel(names=TAGS[::-1])),
    }
    dataset = datasets.Dataset.from_dict(words.to_dict("list"), datasets.Features(features))
    assert score("ner", dataset) == score("ner", files["ner"]) > 0
    with pytest.raises(UserError, match="Choose one split"):
        score("ner", datasets.DatasetDict(test=dataset))
    served, expected = (
        load(foreign["experts"]["mood"]),
        tiny.read_csv(predict(foreign["experts"]["mood"], frame, "out.csv")),
    )
    assert (
        served.predict("mood", frame[["text"]])
        == served.predict("mood", frame["text"])
        == [row["prediction"] for row in expected]
    )
    frame.loc[3, "label"] = None
    finetune("own", foreign["base"], "own", train=frame, inputs=["text"], labels=["label"], trainer={"max_steps": 1})
    assert (
        tiny.read_json("own/task.json")["classes"] == ["calm", "glad", "sad"]
        and evaluate("own")["tasks"]["own"]["examples"] == 5
    )
