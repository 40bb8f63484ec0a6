import csv
import io
import random

from lightning_merge.tables.writing import as_text, csv_writer

CELLS = [
    "",
    "a",
    "a,b",
    'say "a"',
    "two\nlines",
    "\r",
    "100%s",
    "=1+1",
    "-3",
    None,
    True,
    7,
    0.1,
    -1e-9,
    1e22,
    float("nan"),
]


def test_rows_are_written_as_the_csv_module_writes_them(tmp_path):
    choose = random.Random(0)
    rows = [choose.choices(CELLS, k=choose.randint(1, 6)) for _ in range(500)]
    with csv_writer(tmp_path / "rows.csv") as write:
        for row in rows:
            write(row)
    expected = io.StringIO()
    csv.writer(expected).writerows(map(as_text, row) for row in rows)
    assert (tmp_path / "rows.csv").read_bytes() == expected.getvalue().encode()
