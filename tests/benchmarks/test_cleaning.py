from benchmarks.cleaning import results
from benchmarks.cleaning.studies import stamp, studies
from benchmarks.pages import tables_of


def test_the_page_has_the_tables_of_the_results():
    assert tables_of(results.PAGE.read_text()) == results.tables(), "run `make cleaning`"


def test_no_study_lacks_a_result_of_the_present_recipe():
    measured = set(results.read().select("table", "method", "recipe").rows())
    assert measured == {(table, method, stamp(method)) for table, method, _ in studies()}
