import csv
import io
import random

import numpy as np

from lightning_merge.tables.writing import as_text, csv_line, csv_writer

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


def test_an_array_of_numbers_is_written_as_python_would_write_each():
    random = np.random.default_rng(0)
    round_ones = np.float32([0, 1e-4, 1e-3, 1e-2, 0.1, 0.5, 0.123, 1, 2**-11, 0.99999994])
    numbers = np.concatenate(
        [
            (10 ** random.uniform(-5, 0.5, 50_000)).astype(np.float32),
            np.arange(4096, dtype=np.float32) / 4096,  # some are halfway between two answers
            random.integers(0, 0x7F800000, 2000, dtype=np.uint32).view(np.float32) * np.float32(-1),
            *(np.nextafter(round_ones, toward) for toward in (np.float32(0), round_ones, np.float32(2))),
            np.float32(["nan", "inf"]),
        ]
    )
    assert csv_line(["a", numbers, ""]).split(",") == ["a", *(f"{each:.7g}" for each in numbers.tolist()), "\r\n"]
