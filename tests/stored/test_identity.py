"""The digests by which release 0.1 named its vocabularies and checkpoints."""

from dataclasses import asdict, dataclass
from pathlib import Path

import pytest

from tabtransformer.config.pipeline_file import load_pipeline
from tabtransformer.config.schema import Pretrain
from tabtransformer.config.sources import scan_source
from tabtransformer.settings import ModelSettings, VocabularySettings, described
from tabtransformer.stages.pretrain.stage import Pretraining
from tabtransformer.stages.vocabulary.stage import VocabularyStage
from tabtransformer.storage import formats
from tests.stored.write_workdirs import ARCHIVE, unpack

DEFAULTS = "model=null pretrain=null"


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    unpack(Path(__file__).with_name("0.1") / ARCHIVE, folder)
    return folder / "pipeline.yaml"


def digests(pipeline):
    """Return those of the vocabulary's inputs, of the vocabulary, and of pretraining's inputs."""
    table = scan_source(pipeline, "unlabeled")
    stage = VocabularyStage(pipeline, table)
    vocabulary = stage.builder.preview(table)
    return stage.inputs, vocabulary.digest, Pretraining(pipeline, table, vocabulary, None).inputs


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("", "45c0170985689f4d f5d231654d1fde06 53c2e9b61853edb7"),
        (DEFAULTS, "45c0170985689f4d f5d231654d1fde06 90e54b4f0a0ca696"),
        (f"{DEFAULTS} recipe=paper", "45c0170985689f4d f5d231654d1fde06 bade3841e9b47c28"),
        (
            "data.categorical=joined vocabulary.min_count=2 data.csv.null_values=NA",
            "dce6eba30b33f561 061aa7e4daf5f786 cd7ffe61092567f6",
        ),
    ],
)
def test_they_are_what_commit_2bcb09c_gave(file, overrides, expected):
    assert " ".join(digests(load_pipeline(file, overrides.split()))) == expected


def test_a_table_of_more_than_one_window_has_another_identity_than_in_0_2(file):
    """570 of its rows are trained on."""
    found = [digests(load_pipeline(file, [f"pretrain.shuffle_rows={n}"]))[2] for n in (570, 569)]
    assert found == ["63abb14b13c914b4", "5dd2bae9ade975fe"]  # 0.2 gave the first, too


@pytest.mark.parametrize(
    ("section", "base"),
    [("vocabulary", VocabularySettings), ("model", ModelSettings), ("pretrain", Pretrain)],
)
def test_a_later_setting_counts_only_once_it_leaves_the_behaviour_of_0_1(file, section, base):
    @dataclass(frozen=True)
    class Later(base):
        off_by_default: bool = described(False, "")
        better_by_default: int = described(2, "", as_in_0_1=1)
        harmless: int = described(0, "", shapes_result=False)

    pipeline = load_pipeline(file)

    def digests_with(**settings):
        later = Later(**asdict(getattr(pipeline, section)), **settings)
        return digests(pipeline.model_copy(update={section: later}))

    assert digests_with(better_by_default=1, harmless=7) == digests(pipeline)
    assert digests_with() != digests(pipeline)
    assert digests_with(better_by_default=1, off_by_default=True) != digests(pipeline)


def test_a_stored_network_gets_the_behaviour_of_0_1_for_a_later_setting():
    @dataclass(frozen=True)
    class Later(ModelSettings):
        better_by_default: int = described(2, "", as_in_0_1=1)

    assert Later.from_stored(asdict(ModelSettings(width=16))) == Later(16, better_by_default=1)
    assert Later.from_stored(asdict(Later())) == Later()


def test_a_newer_file_format_is_no_reason_to_start_over(file, monkeypatch):
    before = digests(load_pipeline(file))
    monkeypatch.setitem(formats.VERSIONS, "vocabulary", 99)
    assert digests(load_pipeline(file)) == before
