import json

import datasets
import pandas as pd
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

from logitless.finetune.config import config_from
from logitless.finetune.data.readers.sources import open_sources
from logitless.finetune.findings import Findings
from tests.finetune.data.files import call_rows
from tests.finetune.tiny import write_rows

ROWS = call_rows()


def from_json(folder):
    return datasets.Dataset.from_json(str(write_rows(folder / "rows.jsonl", ROWS)), cache_dir=str(folder / "cache"))


WRITERS = {
    "pandas.parquet": lambda path: pd.DataFrame(ROWS).to_parquet(path),
    "list.parquet": lambda path: datasets.Dataset.from_list(ROWS).to_parquet(path),
    "json.parquet": lambda path: from_json(path.parent).to_parquet(path),
    "saved list": lambda path: datasets.Dataset.from_list(ROWS).save_to_disk(path),
    "saved json": lambda path: from_json(path.parent).save_to_disk(path),
    "table.feather": lambda path: pyarrow.feather.write_feather(pa.Table.from_pylist(ROWS), path),
}


def rows_in(data, folder):
    (source,) = open_sources(config_from({"model": "m", "data": data}, folder / "config.yaml"), Findings()).trained
    return [document.fields for document in source.documents(Findings())]


@pytest.mark.parametrize("name", WRITERS)
def test_typed_columns_give_the_rows_that_they_were_made_from(tmp_path, name):
    WRITERS[name](tmp_path / name)
    assert json.dumps(rows_in(name, tmp_path)) == json.dumps(ROWS)


def test_a_hub_set_has_no_filler_nulls_either(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets, "load_dataset", lambda *names, **options: datasets.Dataset.from_list(ROWS))
    assert rows_in("someone/calls", tmp_path) == ROWS


def test_maps_and_dates_are_read_and_a_null_written_as_json_stays(tmp_path):
    columns = {
        "map": pa.array([[("a", 1)]], pa.map_(pa.string(), pa.int64())),
        "days": pa.array([["2024-05-17", "2024-05-17T10:30:00"]]).cast(pa.list_(pa.timestamp("s"))),
        "json": pa.array(['{"x": null}'], pa.json_()),
    }
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    expected = {"map": {"a": 1}, "days": ["2024-05-17", "2024-05-17T10:30:00"], "json": {"x": None}}
    assert rows_in("a.parquet", tmp_path) == [expected]
