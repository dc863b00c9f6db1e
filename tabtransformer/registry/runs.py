"""One MLflow run per stage, and registering what the stage made."""

import logging
import queue
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mlflow.entities import LoggedModelOutput, Metric, Param
from mlflow.exceptions import MlflowException

from tabtransformer.errors import OutageError, UserError
from tabtransformer.registry.store import FOLDER, Store, Version, naming_a_full_disk

if TYPE_CHECKING:
    from tabtransformer.scoring.backbone import Backbone
    from tabtransformer.scoring.model import Model
    from tabtransformer.storage.locking import HeldLock

log = logging.getLogger(__name__)

PARTING_SECONDS = 5  # how long the last live metrics may take to send
INPUTS_TAG = "inputs"  # the digest that identifies a stage, on its run and on its model version
STAGE_TAG = "stage"
MOST_NAMED = 3  # settings in a run's name

History = Mapping[int, Mapping[str, float]]  # metrics by step
Send = Callable[[int, Mapping[str, float]], None]


class Experiment:
    """The MLflow experiment of one pipeline, in which a stage's run is found by its inputs."""

    def __init__(self, store: Store, name: str) -> None:
        self.store = store
        # MLflow would keep the files of an SQLite store in the current folder.
        database = store.database
        beside = str(database.with_name(FOLDER)) if database else None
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
        store.correct_paths(experiment.artifact_location)
        self.id: str = experiment.experiment_id

    def _find(self, inputs: str) -> Any:
        runs = self.store.client.search_runs([self.id], f"tags.{INPUTS_TAG} = '{inputs}'")
        return runs[0] if runs else None

    def has_finished(self, inputs: str) -> bool:
        with self.store.explaining():
            run = self._find(inputs)
        return run is not None and run.info.status == "FINISHED"

    def registered(self, name: str, inputs: str) -> Version | None:
        """Return the version that came from these inputs; of several, the latest."""
        latest = self.store.latest(name)
        if not latest or latest.tags.get(INPUTS_TAG) == inputs:
            return latest
        return next(reversed(self.store.tagged(name, INPUTS_TAG, inputs)), None)

    def finish(self, inputs: str) -> None:
        """Close the run of a stage that was cut off just after it registered its result."""
        with self.store.explaining():
            if (run := self._find(inputs)) and run.info.status != "FINISHED":
                self.store.client.set_terminated(run.info.run_id)

    def _name_for(self, stage: str, inputs: str, params: Mapping[str, str]) -> str:
        """Name a run by the settings in which it differs from the stage's first, and its digest."""
        first = self.store.client.search_runs(
            [self.id], f"tags.{STAGE_TAG} = '{stage}'", max_results=1, order_by=["start_time ASC"]
        )
        differing = differing_settings([params, *(run.data.params for run in first)])[0]
        named = [f"{key.rpartition('.')[2]}={own[:30]}" for key, own in differing.items()]
        return " ".join([stage, *named[:MOST_NAMED], inputs[:6]])

    def open(self, stage: str, inputs: str, params: Mapping[str, Any]) -> "Run":
        """Open the run of the stage with these inputs. A stage that resumes keeps its run."""
        client = self.store.client
        texts = {key: str(value) for key, value in params.items()}
        with self.store.explaining():
            found = self._find(inputs) or client.create_run(
                self.id,
                tags={INPUTS_TAG: inputs, STAGE_TAG: stage},
                run_name=self._name_for(stage, inputs, texts),
            )
            client.update_run(found.info.run_id, "RUNNING")
            new = [Param(key, text) for key, text in texts.items() if key not in found.data.params]
            client.log_batch(found.info.run_id, params=new)
        return Run(self.store, found.info.run_id, self.id, texts)

    @contextmanager
    def run(self, stage: str, inputs: str, params: Mapping[str, Any]) -> Iterator["Run"]:
        """Open a stage's run for the length of the block, and end it as finished or failed."""
        run = self.open(stage, inputs, params)
        try:
            with self.store.explaining():
                yield run
        except OutageError:
            raise
        except BaseException as error:
            with suppress(UserError):
                run.end(error)
            raise
        run.end()


@dataclass(frozen=True)
class Run:
    """The MLflow run of one stage."""

    store: Store
    id: str
    experiment_id: str
    params: dict[str, str]

    def log_metrics(
        self, metrics: Mapping[str, float], step: int = 0, model_id: str | None = None
    ) -> None:
        with self.store.explaining():
            self.store.client.log_batch(self.id, metrics=_entities({step: metrics}, model_id))

    def log_text(self, text: str, name: str) -> None:
        self.store.client.log_text(self.id, text, name)

    def end(self, error: BaseException | None = None) -> None:
        status = "FAILED" if isinstance(error, Exception) else "KILLED" if error else "FINISHED"
        with self.store.explaining():
            self.store.client.set_terminated(self.id, status)

    def _catch_up(self, history: History, model_id: str) -> None:
        """Log the metrics that were dropped in an outage, and the last step's as the model's."""
        last = max(history)
        logged = self.store.client.get_metric_history(self.id, next(iter(history[last])))
        absent = history.keys() - {last} - {metric.step for metric in logged}
        missed = _entities({step: history[step] for step in sorted(absent)})
        self.store.client.log_batch(self.id, missed + _entities({last: history[last]}, model_id))

    def register(
        self,
        name: str,
        scorer: "Backbone | Model",
        history: History | None = None,
        lock: "HeldLock | None" = None,
    ) -> Version:
        """Log a model, then register it: a version exists only once its files and metrics do."""
        from tabtransformer.registry.serving import package

        client, database = self.store.client, self.store.database
        tags = self.store.tags_of(scorer.lineage)
        logged = client.create_logged_model(
            self.experiment_id, name.replace(".", "_"), self.id, tags, self.params
        )
        folders = Path(tempfile.gettempdir()), *([database.parent] if database else [])
        with naming_a_full_disk(*folders), tempfile.TemporaryDirectory() as scratch:
            folder = package(scorer, Path(scratch), self.id, logged.model_id)
            client.log_model_artifacts(logged.model_id, str(folder))
        client.finalize_logged_model(logged.model_id, "READY")
        client.log_outputs(self.id, [LoggedModelOutput(logged.model_id, max(history or [0]))])
        if history:
            self._catch_up(history, logged.model_id)
        with _unless_it_exists():
            client.create_registered_model(name)
        if lock:
            lock.confirm()
        with self.store.as_default():
            version = client.create_model_version(
                name, logged.artifact_location, self.id, tags, model_id=logged.model_id
            )
        title = client.get_run(self.id).info.run_name.rpartition(" ")[0]
        client.update_run(self.id, name=f"{title} {name}/{version.version}".strip())
        return self.store.version_of(version)


def differing_settings(runs: Sequence[Mapping[str, str]]) -> list[dict[str, str]]:
    """Return, of each run's parameters, the settings of the result that are not all alike."""
    keys = {key for params in runs for key in params if "." in key or key in ("recipe", "seed")}
    shaping = (key for key in sorted(keys) if not key.startswith("compute."))
    differing = [key for key in shaping if len({own[key] for own in runs if key in own}) > 1]
    return [{key: own[key] for key in differing if key in own} for own in runs]


@contextmanager
def live_metrics(open_run: Callable[[], Run]) -> Iterator[Send]:
    """Yield a function that logs a step's metrics from a thread, or drops them if MLflow is down.

    If the block fails, the run is marked as failed. Otherwise it stays open.
    """
    waiting: queue.SimpleQueue[Callable[[Run], object] | None] = queue.SimpleQueue()

    def send_all() -> None:
        run, warned = None, False
        while action := waiting.get():
            try:
                run = run or open_run()
                action(run)
            except UserError as error:
                if not warned:
                    log.warning(
                        "%s\nTraining goes on, and its checkpoints keep the metrics.", error
                    )
                warned = True

    sending = threading.Thread(target=send_all, name="metrics", daemon=True)
    sending.start()
    # While the workers start, the run is opened, and what registering needs is imported.
    waiting.put(lambda run: import_module("tabtransformer.registry.serving"))
    try:
        yield lambda step, metrics: waiting.put(lambda run: run.log_metrics(metrics, step))
    except BaseException as error:
        waiting.put(lambda run, error=error: run.end(error))  # type: ignore[misc]
        raise
    finally:
        waiting.put(None)
        sending.join(PARTING_SECONDS)
        with suppress(queue.Empty):  # what a store that hangs has not taken
            while True:
                waiting.get_nowait()
        waiting.put(None)


def _entities(history: History, model_id: str | None = None) -> list[Metric]:
    now = int(time.time() * 1000)
    return [
        Metric(key, value, now, step, model_id=model_id)
        for step, metrics in history.items()
        for key, value in metrics.items()
    ]


@contextmanager
def _unless_it_exists() -> Iterator[None]:
    try:
        yield
    except MlflowException as error:
        if error.error_code not in ("RESOURCE_ALREADY_EXISTS", "ALREADY_EXISTS"):  # Unity Catalog's
            raise
