import pytest
from hypothesis import given
from hypothesis import strategies as st

from tabtransformer.errors import UserError
from tabtransformer.pipeline.config_data import Data
from tabtransformer.pipeline.config_file import load_pipeline
from tests.support import ROOT


@pytest.fixture
def load(tmp_path):
    def load(text, *overrides, encoding="utf-8"):
        (tmp_path / "p.yaml").write_bytes(text.encode(encoding))
        return load_pipeline(tmp_path / "p.yaml", overrides)

    return load


def test_paths_follow_the_file_and_overrides_the_current_folder(load, tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    text = "name: a\ndata: {unlabeled: [x/*.pq, 's3://b/k']}\nfinetune: {backbone: 'models:/b/1'}"
    pipeline = load(text, "data.test=t.parquet")
    assert pipeline.data.unlabeled == (f"{tmp_path}/x/*.pq", "s3://b/k")
    assert pipeline.data.test == (f"{tmp_path}/here/t.parquet",)
    assert pipeline.workdir == f"{tmp_path}/runs/a"
    assert pipeline.finetune.backbone == "models:/b/1"


def test_values_keep_their_spelling(load):
    pipeline = load(
        "name: 2024\ndata: {label: on, positive: yes, categorical: [007, no]}\n"
        "pretrain: {learning_rate: 1e-3, steps: 2_000}\ncompute: {gpu: yes}"
    )
    assert (pipeline.name, pipeline.data.label, pipeline.data.positive) == ("2024", "on", "yes")
    assert pipeline.data.categorical == ("007", "no")
    assert (pipeline.pretrain.learning_rate, pipeline.pretrain.steps) == (0.001, 2000)
    assert pipeline.compute.gpu is True


def test_overrides(load):
    pipeline = load(
        "name: a\ndata: {test: t}\npretrain:\n",
        *("data.positive=>50K", "finetune.budgets=[50,all]", "pretrain.steps=7", "data.test=null"),
    )
    assert (pipeline.data.positive, pipeline.data.test) == (">50K", ())
    assert (pipeline.finetune.budgets, pipeline.pretrain.steps) == ((50, "all"), 7)
    assert load("name: a", "finetune.budgets=50,200").finetune.budgets == (50, 200)


def test_the_papers_recipe_gives_way_to_the_users_keys(load):
    pipeline = load("name: a\nrecipe: paper\npretrain: {objective: mlm}")
    model = pipeline.model
    assert (model.width, model.layers, model.heads, model.column_id_width) == (32, 6, 8, 4)
    assert (pipeline.pretrain.objective, pipeline.pretrain.schedule) == ("mlm", "constant")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows(load, encoding):
    assert load("name: a\r\ndata:\r\n  label: é\r\n", encoding=encoding).data.label == "é"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "name: a\npretrain: {step: 3}",
            "unknown key 'pretrain.step'. Did you mean 'pretrain.steps'",
        ),
        ("name: a\nlabel: y", "unknown key 'label'. Did you mean 'data.label'"),
        ("nmae: a", "unknown key 'nmae'. Did you mean 'name'"),
        ("seed: 1", "'name' is required"),
        ("name: a/b", "only letters"),
        ("name: a\npretrain: {steps: 0}", "pretrain.steps: should be greater than or equal to 1"),
        ("name: a\npretrain: {learning_rate: nan}", "pretrain.learning_rate: should be a finite"),
        ("name: a\npretrain: 3", "pretrain must hold keys"),
        ("name: a\nmodel: {width: 30}", "multiple of heads"),
        ("name: a\nfinetune: {budgets: [-1]}", "label counts"),
        ("name: a\nfinetune: {budgets: [0]}", "so give finetune.hints"),
        ("name: a\ndata: {label: y, numeric: [y]}", "label 'y' is listed as a feature"),
        ("name: a\ndata: {numeric: [x], ignore: [x]}", "'x' in just one"),
        ("name: a\nseed: 1\nseed: 2", "line 3: not valid YAML: seed appears twice"),
        ("name: a\ndata:\n\tlabel: y", "line 3: not valid YAML"),
        ("", "must hold keys"),
    ],
)
def test_mistakes_are_named(load, text, message):
    with pytest.raises(UserError, match=message):
        load(text)


@given(st.text(), st.lists(st.text(min_size=1), unique=True), st.sampled_from(["default", "paper"]))
def test_a_pipeline_travels_unchanged(load, positive, names, recipe):
    pipeline = load(f"name: a\nrecipe: {recipe}\nfinetune: {{budgets: [50, all]}}")
    data = Data(positive=positive, ignore=names)
    pipeline = pipeline.model_copy(update={"data": data})
    assert load(pipeline.to_yaml()) == pipeline
    assert "recipe" not in load(load("name: a").to_yaml()).model_fields_set


def test_the_stock_pipelines_load():
    loaded = {path.stem: load_pipeline(path) for path in ROOT.glob("pipelines/*.yaml")}
    assert {name: (p.compute.workers, p.compute.gpu) for name, p in loaded.items()} == {
        "events": (1, False),
        "laptop": (1, False),
        "single-v100": (1, True),
        "multi-gpu": (4, True),
    }
    assert load_pipeline(ROOT / "demo/census.yaml").workdir == str(ROOT / "runs/census")
