"""A column kind and a file format that are defined here, and nowhere else, work throughout."""

import io
from dataclasses import dataclass
from typing import ClassVar

import polars as pl
import pytest

from tabtransformer import TabTransformerClassifier, load_model
from tabtransformer.data import readers
from tabtransformer.data.readers.base import Reader
from tabtransformer.data.values import ValueType, as_series
from tabtransformer.errors import UserError
from tabtransformer.features import kinds
from tabtransformer.features.kinds.categorical import Categorical, CategoricalCounter
from tabtransformer.storage import fs
from tests.support import customers, vocabulary_of, vocabulary_of_shards


@dataclass(frozen=True)
class Domain(Categorical):
    role: ClassVar = "domain"

    @staticmethod
    def parse(values, column):
        return as_series(values).str.split("@").list.last()


class DomainCounter(CategoricalCounter):
    feature: ClassVar = Domain

    @staticmethod
    def recognises(column, role):
        return role is None and ValueType.TEXT in column.value_types

    def adding(self, values):
        return super().adding(pl.DataFrame({"": Domain.parse(values, "")}).to_arrow()[0])

    def build(self):
        built = Domain.from_counts(self.name, "domains", self.counts, self.missing, self.settings)
        return {self.name: built}


def test_a_new_column_kind_is_pretrained_fitted_and_stored(tmp_path):
    rows = customers(300)
    addresses = rows.select(email=pl.format("{}@{}.example", pl.int_range(300), "churned"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kinds, "KINDS", (DomainCounter, *kinds.KINDS))
        classifier = TabTransformerClassifier(pretrain_steps=2)
        classifier.fit(addresses[:40], rows["churned"][:40], unlabeled=addresses)
        classifier.model_.save(tmp_path)
        assert load_model(tmp_path).predict(addresses).tolist() == rows["churned"].to_list()
    with pytest.raises(UserError, match="unknown role 'domain'"):
        load_model(tmp_path)


class LinesReader(Reader):
    suffixes: ClassVar = (".lines",)

    @staticmethod
    def recognises(file, first_bytes):
        return False

    def as_parquet(self, file, folder):
        pl.read_ndjson(fs.read(file.uri)).write_parquet(content := io.BytesIO())
        fs.write(uri := f"{folder}/lines.parquet", content.getvalue())
        return uri


def test_a_copy_of_a_new_file_format_is_not_taken_for_text(monkeypatch, tmp_path):
    monkeypatch.setattr(readers, "READERS", (LinesReader, *readers.READERS))
    monkeypatch.chdir(tmp_path)
    rows = customers(200).with_columns(code=pl.col("tenure").cast(pl.String))
    rows.write_ndjson("rows.lines")
    assert vocabulary_of_shards("rows.lines") == vocabulary_of(rows)
