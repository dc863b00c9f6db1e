"""What the releases made public. A later release may add to these lists, and takes nothing off."""

import inspect
from pathlib import Path

import pytest
import typer

import tabtransformer
from tabtransformer import stages
from tabtransformer.cli import app
from tabtransformer.pipeline.config import keys_of

CSV_FLAGS = """--separator --header --no-header --columns --skip-rows --null-values --decimal
    --thousands --date-format --encoding --skip-after-header --quote --escape --sheet"""
READING = f"--related --as-of {CSV_FLAGS}"
SCORING = f"model rows output --keep --ray --address --tracking-uri --gpu --overwrite {READING}"
COMMANDS = {  # the arguments in their order, and the flags
    "init": f"data overrides --label --unlabeled --key --output --name --preset {CSV_FLAGS}",
    **dict.fromkeys(("vocab", "pretrain"), "file overrides"),
    **dict.fromkeys(("run", "refresh", "finetune", "report"), "file overrides --run-id"),
    "select": "file overrides --output --count --random",
    "submit": """file overrides --address --stage --wait --no-wait --count --random --output
        --run-id""",
    "schedule": "file overrides --address --wait --no-wait --cron --image --output",
    "status": "job --address",
    "logs": "job --address --follow",
    "stop": "job --address",
    "models": "pipeline --tracking-uri",
    "pull": "model_uri directory --tracking-uri",
    "promote": "model_uri --tracking-uri",
    "predict": f"{SCORING} --threshold --interval --explain",
    "evaluate": f"model rows --by --group --label --threshold --tracking-uri {READING}",
    "embed": SCORING,
    "export": f"model directory --tracking-uri --fast --unlabeled {CSV_FLAGS}",
    "benchmark": """file overrides --output --sweep --device --precision --threads --warm-ups
        --repeats""",
}
KEYS = {
    "": "name workdir recipe seed tracking_uri experiment model_prefix",
    "data.": """unlabeled labeled test validation label key relabel positive task categorical
        numeric ignore text group time""",
    "data.csv.": """separator header columns skip_rows null_values decimal thousands date_format
        encoding unlabeled labeled test validation skip_after_header quote escape sheet""",
    "vocabulary.": "min_count max_categories max_distinct text_model",
    "model.": """width layers heads norm column_id_width column_id_added numeric_tokens
        numeric_bins mask_with attention""",
    "pretrain.": """objective steps batch_size learning_rate schedule weight_decay corruption_rate
        corruption replacement rtd_head shuffle_rows log_every checkpoint_every continue_from""",
    "finetune.": "head C learning_rate patience max_epochs budgets backbone threshold",
    "report.": "draws baselines analyses",
    "compute.": "workers gpu cpus_per_worker precision max_restarts cpus_per_finetune gpu_options",
}
CHOICES = {
    "recipe": "default paper",
    "data.task": "binary multiclass regression",
    "model.norm": "pre post",
    "model.mask_with": "mask missing",
    "pretrain.objective": "rtd mlm both",
    "pretrain.schedule": "one_cycle constant",
    "pretrain.corruption": "dynamic static",
    "pretrain.replacement": "frequency uniform",
    "pretrain.rtd_head": "per_column shared",
    "finetune.head": "auto gp linear mlp",
    "report.baselines": """untrained linear boosted_trees catboost mlp entropy_regularisation
        pseudo_labelling denoising_autoencoder""",
    "compute.precision": "auto fp32 bf16 fp16",
    "compute.gpu_options": "cuda_graphs fused_attention overlap",
}
STAGES = {  # the keywords of each. tests/cli/test_json.py has the keys of their results
    **dict.fromkeys(("vocab", "pretrain"), ""),
    **dict.fromkeys(("run", "refresh", "finetune", "report"), "run_id"),
    "select": "output count random pool newest",
}
ESTIMATOR_KEYWORDS = """head learning_rate patience max_epochs pretrain_steps categorical numeric
    ignore random_state tracking_uri text text_model related as_of"""
ESTIMATOR = {"fit": "X y validation unlabeled", "predict": "X", "score": "X y sample_weight"}
MEMBERS = {  # each method's arguments in their order; None for an attribute
    "classifier": ESTIMATOR
    | {"predict_proba": "X"}
    | dict.fromkeys(("classes_", "model_", "backbone_", "n_features_in_", "feature_names_in_")),
    "regressor": ESTIMATOR | dict.fromkeys(("model_", "backbone_", "n_features_in_")),
    "model": {"predict": "frame", "predict_proba": "frame", "save": "folder"}
    | {"predict_interval": "frame level", "explain": "frame of_class"}
    | dict.fromkeys(("classes_", "base_value", "threshold")),
    "backbone": {"embed": "frame", "fit": "X y", "transform": "X", "save": "folder", "width": None},
}
STORED = Path(__file__).parent / "stored/0.1"


def assert_callable_as_before(function, positional, keywords=""):
    signature, names = inspect.signature(function), positional.split()
    bound = signature.bind(*names, **dict.fromkeys(keywords.split()))
    assert [bound.arguments[name] for name in names] == names


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_keeps_its_arguments_and_flags(name):
    command = typer.main.get_command(app).commands[name]
    options = [each for each in command.params if each.param_type_name == "option"]
    flags = {flag for option in options for flag in (*option.opts, *option.secondary_opts)}
    arguments = [each.name for each in command.params if each not in options]
    words = COMMANDS[name].split()
    old_arguments = [word for word in words if not word.startswith("--")]
    assert arguments[: len(old_arguments)] == old_arguments
    assert flags >= set(words) - set(old_arguments)
    assert {option.opts[0] for option in options if option.required} <= set(words)


def test_the_version_flag(cli):
    assert cli("--version") == (0, f"{tabtransformer.__version__}\n", "")


def test_a_pipeline_file_keeps_its_keys_and_their_choices():
    keys = {key.dotted: key for key in keys_of()}
    assert keys.keys() >= {prefix + name for prefix in KEYS for name in KEYS[prefix].split()}
    for key, choices in CHOICES.items():
        for choice in choices.split():
            assert repr(choice) in repr(keys[key].annotation)


def test_the_package_keeps_its_functions_and_classes():
    for loader in (tabtransformer.load_model, tabtransformer.load_backbone):
        assert_callable_as_before(loader, "source tracking_uri")
    assert_callable_as_before(
        tabtransformer.select_rows, "backbone pool count labeled random_state"
    )
    classifier = tabtransformer.TabTransformerClassifier
    assert_callable_as_before(classifier, "backbone", f"{ESTIMATOR_KEYWORDS} C positive threshold")
    assert_callable_as_before(
        tabtransformer.TabTransformerRegressor, "backbone", ESTIMATOR_KEYWORDS
    )
    from tabtransformer.errors import TemporaryError, UserError

    assert issubclass(UserError, ValueError)
    assert issubclass(TemporaryError, UserError)


@pytest.mark.parametrize("name", STAGES)
def test_a_stage_keeps_its_function(name):
    assert_callable_as_before(getattr(stages, name), "file overrides", STAGES[name])


@pytest.mark.parametrize("owner", MEMBERS)
def test_an_object_keeps_its_methods_and_attributes(owner):
    rows = {"x": [1.5, 2.5, 3.5, 4.5]}
    instance = {
        "classifier": lambda: tabtransformer.TabTransformerClassifier().fit(rows, [0, 0, 1, 1]),
        "regressor": lambda: tabtransformer.TabTransformerRegressor().fit(rows, [0.5, 1, 2, 3]),
        "model": lambda: tabtransformer.load_model(STORED / "binary-gp"),
        "backbone": lambda: tabtransformer.load_backbone(STORED / "backbone"),
    }[owner]()
    for name, arguments in MEMBERS[owner].items():
        assert hasattr(instance, name), name
        if arguments:
            assert_callable_as_before(getattr(instance, name), arguments)
