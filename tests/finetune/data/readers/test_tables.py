import json

import datasets
import pandas as pd
import pytest

from logitless.finetune.errors import InputError
from tests.finetune.data.files import rows_of

CHAT = [{"role": "user", "content": 'it\'s "a"\n'}, {"role": "assistant", "content": "b"}]


@pytest.mark.parametrize(
    "rows",
    [
        [{"messages": CHAT}],
        [{"prompt": CHAT[:1], "completion": CHAT[1:]}],
        [{"instruction": "a", "output": "b", "history": [["c", "d"]]}],
        [{"instruction": "a", "input": "b", "output": "c"}, {"instruction": "d", "output": "e"}],
        [{"prompt": "1 + 1 = ", "completion": 2}],
    ],
    ids=["chat", "chat in two", "history", "missing value", "number"],
)
def test_what_pandas_writes_gives_the_samples_of_its_rows(build, tmp_path, rows):
    table, clean = pd.DataFrame(rows), build([row | {key: "2" for key in row if row[key] == 2} for row in rows])
    table.to_csv(tmp_path / "a.csv")
    table.map(lambda cell: json.dumps(cell) if isinstance(cell, list) else cell).to_csv(tmp_path / "b.csv")
    (tmp_path / "c.json").write_text(json.dumps(table.to_dict("records")))
    table.to_parquet(tmp_path / "d.parquet")
    for name in ("a.csv", "b.csv", "c.json", "d.parquet"):
        built = build(tmp_path / name)
        assert (built.texts, built.trained, built.findings) == (clean.texts, clean.trained, []), name


def test_text_that_looks_like_a_list_stays_text(build, tmp_path):
    pd.DataFrame([{"prompt": str(CHAT), "completion": "['a', 'b']"}]).to_csv(tmp_path / "a.csv")
    assert build(tmp_path / "a.csv").texts == [f"{CHAT}['a', 'b']<end>"]


@pytest.mark.parametrize("row", [{"messages": CHAT}, {"input_ids": [5, 6, 7]}])
def test_a_list_that_numpy_printed_is_refused_with_the_export_to_use(build, tmp_path, row):
    datasets.Dataset.from_list([row]).to_csv(tmp_path / "a.csv")
    with pytest.raises(InputError, match=r"line 2.*Dataset.to_json"):
        build(tmp_path / "a.csv")


@pytest.mark.parametrize("orient", [None, "index", "split", "table"])
@pytest.mark.parametrize("indent", [0, 2])
def test_a_table_in_one_object_is_refused_with_the_option_to_use(build, tmp_path, orient, indent):
    pd.DataFrame(rows_of("a")).to_json(tmp_path / "a.json", orient=orient, indent=indent)
    with pytest.raises(InputError, match='orient="records"'):
        build(tmp_path / "a.json")
