import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from tabtransformer.pipeline import sizing
from tabtransformer.pipeline.init import stock_pipelines
from tabtransformer.pipeline.sizing import Size, learning_rate_for, size_for


@pytest.mark.parametrize(
    ("rows", "most_batch_size", "rate", "expected"),
    [
        (1000, 192, 5000, Size(600, 192, 32)),
        (5000, 192, 5000, Size(1400, 192, 32)),
        (100_000, 192, 1000, Size(3000, 192, 32)),
        (100_000, 192, 5000, Size(7900, 192, 32)),
        (100_000, 192, 20_000, Size(12_000, 192, 32)),
        (5_000_000, 192, 5000, Size(26_100, 192, 32)),
        (10**9, 192, 5000, Size(46_900, 192, 32)),
        (10**6, 192, 30, Size(600, 192, 16)),
        (10_000, 2048, None, Size(1000, 512, 32)),
        (10**8, 2048, None, Size(48_900, 2048, 32)),
    ],
)
def test_sizes_follow_the_table_and_the_machine(rows, most_batch_size, rate, expected):
    assert size_for(rows, most_batch_size, rate and (lambda width: rate)) == expected


@given(st.integers(2, 10**10), st.floats(100, 1e6))
def test_a_cpu_never_gets_much_more_than_its_time(rows, rate):
    size = size_for(rows, 192, lambda width: rate)
    assert (size.steps - 100) * size.batch_size / rate <= sizing.CPU_SECONDS


@pytest.mark.parametrize("preset", stock_pipelines().values())
def test_each_presets_rate_suits_its_batch(preset):
    section = yaml.safe_load(preset.read_text())["pretrain"]
    assert section.get("learning_rate", 0.005) == learning_rate_for(section["batch_size"])
