"""Labels and keys in text files: each stays what it was, and finds its own row."""

from datetime import date, datetime

import polars as pl
import pytest

from tabtransformer.data.dialect import Dialect
from tabtransformer.data.sources import Files
from tabtransformer.errors import UserError
from tabtransformer.labels.files import LabelFiles
from tabtransformer.labels.reading import LabelReader
from tabtransformer.pipeline.config import Pipeline
from tabtransformer.pipeline.labels import Labels
from tests.support import scan_files

DAYS = [date(2026, 1, 2), date(2026, 2, 1)]


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(keys, content, classes=None, **dialect):
        """Return the labels by their row among `keys`, which may be a CSV file's content."""
        if isinstance(keys, str):
            (tmp_path / "shard").write_text(keys.replace(" / ", "\n"))
        else:
            pl.DataFrame({"id": keys}).write_parquet("shard")
        (tmp_path / "labels.csv").write_text(content.replace(" / ", "\n"))
        shards = scan_files(["shard"])
        reader = LabelReader("y", {}, ("id",), lambda: shards, lambda table: False, classes)
        found = reader.read(LabelFiles.find(Files(["labels.csv"], Dialect(**dialect)), "y", "."))
        return dict(zip(found.rows.rows.tolist(), found.answers, strict=True))

    return read


@pytest.mark.parametrize(
    ("content", "classes", "expected"),
    [
        ("id,y,sure / a,NA,1 / b,EU,NA", None, ["NA", "EU"]),
        ("id,y / a,1- / b,1", None, ["1-", "1"]),
        ("id,y / a,NA / b,1", None, [None, 1]),
        ("id,y / a,$5 / b,$10", None, [5, 10]),
        ("id,y / a,$5 / b,$10", [], ["$5", "$10"]),
        ("id,y / a,$5 / b,NA", ["$5", "$10"], ["$5", None]),
        ("id;y / a;1,2 / b;1", [], ["1,2", "1"]),
        ("id;y / a;1,0 / b;0,0", [], [1, 0]),
        ("id;y / a;1,5 / b;2,5", ["1.5", "2.5"], [1.5, 2.5]),
    ],
)
def test_a_class_stays_as_it_is_written(read, content, classes, expected):
    assert read(["a", "b"], content, classes) == dict(enumerate(expected))


@pytest.mark.parametrize(
    ("keys", "content"),
    [
        (["DE", "NA"], "id,y,sure / NA,a,1 / DE,b,NA"),
        ("id;x / 1.100;0,5 / 1.200;2", "id,y / 1.200,a / 1.100,b"),
        ("id,x / 31/01/2026,1 / 01/02/2026,2", "id,y / 01/02/2026,a / 31/01/2026,b"),
        (DAYS, "id,y / 01.02.2026,a / 02.01.2026,b"),
        (
            [datetime(2026, 1, 31), datetime(2026, 2, 1, 10)],
            "id,y / 01/02/2026 10:00,a / 31/01/2026 00:00,b",
        ),
    ],
)
def test_a_key_finds_its_row(read, keys, content):
    assert read(keys, content) == {1: "a", 0: "b"}


@pytest.mark.parametrize(
    ("keys", "content", "flag"),
    [
        ([2, 2000], "id;y / 2.000;a", {"thousands": "."}),
        ([2, 2000], "id,y / 2.000,a", {"thousands": "."}),
        ([2, 2000], 'id,y / "2,000",a', {"decimal": "."}),
        (DAYS, "id,y,on / 01/02/2026,a,25.03.2026", {"date_format": "%d/%m/%Y"}),
    ],
)
def test_a_key_with_two_readings_is_refused_until_a_flag_chooses(read, keys, content, flag):
    with pytest.raises(UserError, match=r"the key 'id' holds .* Give either"):
        read(keys, content)
    assert read(keys, content, **flag) == {1: "a"}


@pytest.mark.parametrize(
    ("classes", "given"), [(["$10", "$5"], {}), (["1,2", "1,3"], {"task": "binary"})]
)
def test_a_pipelines_classes_stay_as_they_are_written(tmp_path, classes, given):
    pl.DataFrame({"x": range(20), "y": classes * 10}).write_csv(path := tmp_path / "labels.csv")
    data = {"labeled": str(path), "label": "y"} | given
    pipeline = Pipeline(name="a", workdir=str(tmp_path), data=data)
    assert Labels.read(pipeline, ()).target.classes == classes
