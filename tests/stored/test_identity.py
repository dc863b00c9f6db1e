"""The digests by which release 0.1 named its vocabularies and checkpoints."""

from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import pytest

from tabtransformer import migrations
from tabtransformer.pipeline import identity
from tabtransformer.pipeline.config import Pretrain, builder_for, scan_source
from tabtransformer.pipeline.config_file import load_pipeline
from tabtransformer.pipeline.pretrain.stage import Pretraining
from tabtransformer.pipeline.vocabulary import VocabularyStage
from tabtransformer.settings import ModelSettings, VocabularySettings, described
from tabtransformer.storage import formats, fs
from tests.stored.write_workdirs import ARCHIVE, unpack

DEFAULTS = "model=null pretrain=null"


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    unpack(Path(__file__).with_name("0.1") / ARCHIVE, folder)
    return folder / "pipeline.yaml"


def digests(pipeline):
    """Return the old ones of the vocabulary's inputs, the vocabulary, and pretraining's inputs."""
    for model, pretrain in migrations.earlier_defaults(pipeline.model, pipeline.pretrain)[-1:]:
        pipeline = pipeline.model_copy(update={"model": model, "pretrain": pretrain})
    table = scan_source(pipeline, "unlabeled")
    vocabulary = builder_for(pipeline, table).preview(table)
    settings = identity.vocabulary_settings(pipeline)
    counted = migrations.old_vocabulary_digest(table, settings, partial(builder_for, pipeline))
    settings = identity.pretraining_settings(
        Pretraining(pipeline, table, vocabulary, None).pipeline
    )
    trained = migrations.old_pretraining_digest(table, vocabulary.digest, settings, None)
    return counted, vocabulary.digest, trained


def todays(pipeline):
    table = scan_source(pipeline, "unlabeled")
    stage = VocabularyStage(pipeline, table)
    return stage.inputs, Pretraining(pipeline, table, stage.builder.preview(table), None).inputs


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


@pytest.mark.parametrize(("window", "is_kept"), [(570, True), (569, False)])
def test_an_old_run_keeps_its_digest_only_if_one_window_held_the_table(
    file, tmp_path, window, is_kept
):
    """570 of its rows are trained on."""
    pipeline = load_pipeline(file, [f"pretrain.shuffle_rows={window}", f"workdir={tmp_path}"])
    old = digests(pipeline)[2]
    assert todays(pipeline)[1] != old
    fs.write(pipeline.path("checkpoints", old, "step"), b"")
    assert (todays(pipeline)[1] == old) == is_kept


@pytest.mark.parametrize(
    ("section", "base"),
    [("vocabulary", VocabularySettings), ("model", ModelSettings), ("pretrain", Pretrain)],
)
def test_a_setting_counts_if_it_is_set_and_shapes_the_result(file, section, base):
    @dataclass(frozen=True)
    class Later(base):
        optional: int | None = described(None, "")
        harmless: int = described(0, "", shapes_result=False)

    pipeline = load_pipeline(file)

    def digests_with(**settings):
        later = Later(**asdict(getattr(pipeline, section)), **settings)
        return todays(pipeline.model_copy(update={section: later}))

    assert digests_with(harmless=7) == todays(pipeline)
    assert digests_with(optional=1) != todays(pipeline)


def test_a_network_of_0_1_has_full_attention_and_every_other_setting():
    text = (Path(__file__).with_name("0.1") / "backbone/manifest.json").read_text()
    settings = migrations.load(text, "backbone", "")["model"]
    assert '"attention"' not in text
    assert settings["attention"] == "full"
    assert settings.keys() == asdict(ModelSettings()).keys()


def test_a_newer_file_format_is_no_reason_to_start_over(file, monkeypatch):
    before = todays(load_pipeline(file))
    monkeypatch.setitem(formats.VERSIONS, "vocabulary", 99)
    assert todays(load_pipeline(file)) == before
