"""One MLflow run per stage, and registering what the stage made."""

import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlflow.entities import LoggedModelOutput, Metric, Param
from mlflow.exceptions import MlflowException

from tabtransformer.errors import UserError
from tabtransformer.registry.packaging import package
from tabtransformer.registry.store import SQLITE, Store, Version
from tabtransformer.scoring.backbone import Backbone
from tabtransformer.scoring.model import Model

INPUTS_TAG = "inputs"  # the digest that identifies a stage, on its run and on its model version


@dataclass(frozen=True)
class Run:
    store: Store
    id: str
    experiment_id: str
    params: dict[str, str]

    def log_metrics(
        self, metrics: Mapping[str, float], step: int = 0, model_id: str | None = None
    ) -> None:
        now = int(time.time() * 1000)
        batch = [Metric(key, value, now, step, model_id=model_id) for key, value in metrics.items()]
        with self.store.explaining():
            self.store.client.log_batch(self.id, metrics=batch)

    def history(self, key: str) -> dict[int, float]:
        """Return a metric's latest value at each step."""
        logged = self.store.client.get_metric_history(self.id, key)
        return {m.step: m.value for m in sorted(logged, key=lambda m: (m.step, m.timestamp))}

    def log_text(self, text: str, name: str) -> None:
        self.store.client.log_text(self.id, text, name)

    def register(self, name: str, scorer: Backbone | Model, step: int = 0) -> Version:
        """Log a model, then register it: a version exists only once all its files do."""
        client = self.store.client
        logged = client.create_logged_model(
            self.experiment_id, name.replace(".", "_"), self.id, scorer.lineage, self.params
        )
        with tempfile.TemporaryDirectory() as scratch:
            folder = package(scorer, Path(scratch), self.id, logged.model_id)
            client.log_model_artifacts(logged.model_id, str(folder))
        client.finalize_logged_model(logged.model_id, "READY")
        client.log_outputs(self.id, [LoggedModelOutput(logged.model_id, step)])
        with _unless_it_exists():
            client.create_registered_model(name)
        version = client.create_model_version(
            name, logged.artifact_location, self.id, scorer.lineage, model_id=logged.model_id
        )
        return self.store.version_of(version)


class Experiment:
    """The runs of one pipeline."""

    def __init__(self, store: Store, name: str) -> None:
        self.store = store
        # MLflow would keep the files of an SQLite store in the current folder.
        beside = None
        if store.uri.startswith(SQLITE):
            beside = str(Path(store.uri.removeprefix(SQLITE)).absolute().with_name("mlartifacts"))
        with store.explaining():
            if store.client.get_experiment_by_name(name) is None:
                with _unless_it_exists():
                    store.client.create_experiment(name, beside)
            experiment = store.client.get_experiment_by_name(name)
        assert experiment is not None
        if experiment.lifecycle_stage != "active":
            raise UserError(
                f"The MLflow experiment {name!r} was deleted. Restore it with `mlflow experiments "
                f"restore --experiment-id {experiment.experiment_id}`, or choose another name."
            )
        self.id: str = experiment.experiment_id

    def _find(self, inputs: str) -> Any:
        runs = self.store.client.search_runs([self.id], f"tags.{INPUTS_TAG} = '{inputs}'")
        return runs[0] if runs else None

    def has_finished(self, inputs: str) -> bool:
        with self.store.explaining():
            run = self._find(inputs)
        return run is not None and run.info.status == "FINISHED"

    @contextmanager
    def run(self, name: str, inputs: str, params: Mapping[str, Any]) -> Iterator[Run]:
        """Open the run of the stage with these inputs. A stage that resumes keeps its run."""
        client = self.store.client
        texts = {key: str(value) for key, value in params.items()}
        with self.store.explaining():
            found = self._find(inputs) or client.create_run(
                self.id, tags={INPUTS_TAG: inputs}, run_name=name
            )
            run_id = found.info.run_id
            client.update_run(run_id, "RUNNING")
            new = [Param(key, text) for key, text in texts.items() if key not in found.data.params]
            client.log_batch(run_id, params=new)
            try:
                yield Run(self.store, run_id, self.id, texts)
            except BaseException as error:
                with suppress(MlflowException):
                    status = "FAILED" if isinstance(error, Exception) else "KILLED"
                    client.set_terminated(run_id, status)
                raise
            client.set_terminated(run_id)


@contextmanager
def _unless_it_exists() -> Iterator[None]:
    try:
        yield
    except MlflowException as error:
        if error.error_code != "RESOURCE_ALREADY_EXISTS":
            raise
