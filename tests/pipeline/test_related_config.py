import pytest

from tabtransformer.errors import UserError
from tabtransformer.pipeline.config_data import Data
from tabtransformer.pipeline.config_file import load_pipeline
from tabtransformer.pipeline.submit import refuse_credentials

FILE = """
name: shop
data:
  as_of: 2026-03-01
  csv: {separator: ";"}
  related:
    purchases: {path: purchases/, by: customer_id, time: bought_at, csv: {decimal: ","}}
    products: {path: [products.csv], by: {product_id: id}, of: purchases}
"""


@pytest.fixture
def load(tmp_path):
    (tmp_path / "pipeline.yaml").write_text(FILE)
    return lambda *overrides: load_pipeline(tmp_path / "pipeline.yaml", overrides)


@pytest.mark.parametrize("as_of", ["2026-03-01", "2026-03-01 12:30:00+02:00", "101", "1e3", "day"])
def test_related_tables_survive_being_shipped(load, tmp_path, as_of):
    pipeline = load(f"data.as_of={as_of}")
    (tmp_path / "job").mkdir()
    (tmp_path / "job/pipeline.yaml").write_text(pipeline.to_yaml())
    data = load_pipeline(tmp_path / "job/pipeline.yaml").data

    assert data == pipeline.data
    assert (data.as_of, data.key) == (as_of, ("customer_id",))
    assert data.related_paths == [str(tmp_path / "purchases"), str(tmp_path / "products.csv")]
    assert data.related["products"].by == {"product_id": "id"}
    assert data.related_source("purchases").flags == {"separator": ";", "decimal": ","}
    assert data.related_source("products").flags == {"separator": ";"}


def test_a_cut_off_may_be_a_number():
    assert Data(as_of=101).as_of == "101"


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.as_of=null", "related.purchases has a time, so give data.as_of"),
        ("data.related.products.of=products", "which is no other table"),
        ("data.related.products.by=[]", "data.related.products.by: give a column"),
        ("data.related.products.path=[]", "related.products needs a path"),
        ("data.related.products.tme=day", "Did you mean 'data.related.products.time'"),
        ("data.related.more.path=more.csv", "'data.related.more.by' is required"),
        ("data.related.purchases.of=products", "List the events first"),
        ("data.related=purchases.csv", "data.related must hold keys and values"),
        ("data.key=order_id", "the rows are the keys of purchases"),
        ("data.where=customer_id > 3", "data.where cannot filter"),
    ],
)
def test_mistakes_that_need_no_rows_are_refused_at_once(load, override, message):
    with pytest.raises(UserError, match=message):
        load(override)


def test_a_password_in_a_related_path_is_not_shipped(load):
    refuse_credentials(load("data.related.products.path={uri: 'postgresql://me@db/x', query: y}"))
    with pytest.raises(UserError, match="password"):
        refuse_credentials(load("data.related.products.path=s3://me:secret@bucket/products"))
