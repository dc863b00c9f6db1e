"""What `submit` and `schedule` check first, as a short job on the cluster itself."""

import os
import uuid
from contextlib import suppress

from tabtransformer.cluster import capacity
from tabtransformer.cluster.joblog import (
    BudgetState,
    BudgetSummary,
    CheckAnswer,
    CheckRequest,
    SchedulePlan,
    StoreIdentity,
)
from tabtransformer.cluster.session import join_quietly
from tabtransformer.data.listing import list_files
from tabtransformer.errors import UserError
from tabtransformer.evaluation.comparison import Methods
from tabtransformer.evaluation.metrics import metrics_of
from tabtransformer.evaluation.results import BudgetResult, Report
from tabtransformer.pipeline.config import Pipeline
from tabtransformer.pipeline.finetune import BudgetPlan, has_challenged
from tabtransformer.pipeline.finetune_inputs import FinetuneContext, read_labels
from tabtransformer.pipeline.report import RESULTS, methods_to_compare, read_result, scoring_inputs
from tabtransformer.registry.runs import Experiment
from tabtransformer.registry.store import Store, database_path
from tabtransformer.storage import fs


def plan_schedule(pipeline: Pipeline) -> SchedulePlan:
    """Pin the backbone, and summarise each budget that needs no job."""
    labels = read_labels(pipeline, budgets=())
    context = FinetuneContext.open(pipeline, labels, pipeline.backbone_uri)
    methods = methods_to_compare(context)
    budgets = {}
    for budget in pipeline.finetune.budgets:
        try:
            labels.check((budget,))
            plan = BudgetPlan(context, budget)
            state = BudgetState(inputs=plan.inputs, summary=_summary_if_done(plan, methods))
        except UserError:  # its job will fail with this message, and the others go on
            state = BudgetState()
        budgets[str(budget)] = state
    return SchedulePlan(backbone=context.methods.backbone.source, budgets=budgets)


def _summary_if_done(plan: BudgetPlan, methods: Methods) -> BudgetSummary | None:
    """A budget is done once it is registered, has met the champion, and is in the report."""
    model = plan.find()
    if not model or not has_challenged(model):
        return None
    report = read_result(plan.context.pipeline.path(RESULTS), Report)
    for result in report.budgets if report else ():
        if result.model == model.version.uri and result.inputs == scoring_inputs(plan, methods):
            return summarise(result, plan.context.experiment.store)
    return None


def summarise(result: BudgetResult, store: Store) -> BudgetSummary:
    metric = metrics_of(result.task)[0]
    own = result.own_intervals.get("pretrained")
    champion = store.champion(store.resolve(result.model).name)
    return BudgetSummary(
        model=result.model,
        score=f"{metric.title} {own[metric.key]}" if own else "not scored",
        champion=champion.uri if champion else "",
    )


_NO_LABELS = "vocab", "pretrain", "select"
_SHARE = "Use s3://, or a folder that every node has mounted."


def preflight(pipeline: Pipeline, request: CheckRequest) -> CheckAnswer:
    join_quietly()
    purpose, store = request.purpose, request.store
    pretrains, finetunes = purpose in ("run", "pretrain"), purpose not in _NO_LABELS
    on_any_node = finetunes and not pretrains
    data = pipeline.data
    sources = [*data.labeled, *data.test, *data.validation] if finetunes else []
    flags_a_share = (
        "share" in aim if isinstance(aim := pipeline.finetune.threshold, dict) else False
    )
    if not on_any_node or data.key or flags_a_share or pipeline.finetune.base_rate:
        sources += data.unlabeled
    local = [path for path in (*sources, pipeline.workdir) if not fs.is_remote(path)]
    if not fs.is_remote(pipeline.workdir) and not os.path.isdir(pipeline.workdir):
        raise UserError(f"The cluster cannot see the work directory {pipeline.workdir}. {_SHARE}")
    files = [_first_file(source) for source in sources]
    if on_any_node and os.path.isdir(pipeline.backbone_uri):
        files.append(pipeline.backbone_uri)

    uri = _address_of(store, pipeline.experiment_name) if store else None
    pipeline = pipeline.model_copy(update={"tracking_uri": uri or pipeline.tracking_uri})
    _refuse_sqlite(pipeline)
    identity = Experiment.of(pipeline).store.identity(pipeline.experiment_name)
    marker = pipeline.path(f".seen-{uuid.uuid4().hex}")
    try:
        fs.write(marker, b"")
    except OSError as error:
        raise UserError(f"The cluster cannot write to {pipeline.workdir}: {error}") from error
    try:
        capacity.check_every_node(pipeline, files, marker, identity if on_any_node else None)
    finally:
        fs.delete(marker)

    answer = CheckAnswer(tracking_uri=uri)
    if local and capacity.autoscales():
        answer.warnings.append(f"Nodes that the autoscaler adds must see {local[0]} too.")
    # Only these last checks need torch, which takes seconds to import.
    from tabtransformer.pipeline.run import check

    if purpose == "schedule":
        answer.schedule = plan_schedule(pipeline)
        has_work = not all(state.summary for state in answer.schedule.budgets.values())
    else:  # `select` checks first thing, and is short
        has_work = purpose == "select" or check(pipeline, purpose)
    # These come last, because an autoscaler answers by starting nodes.
    if has_work and pretrains:
        if pipeline.compute.gpu:
            capacity.check_gpu_nodes()
        capacity.cluster_resources(pipeline.compute)
    elif has_work:
        capacity.require_cpus(pipeline.compute.cpus_per_finetune if on_any_node else 1)
    return answer


def _first_file(source: str) -> str:
    try:
        return list_files([source])[0].uri
    except (UserError, OSError) as error:
        advice = "" if fs.is_remote(source) else f" {_SHARE}"
        raise UserError(f"On the cluster's head: {error}{advice}") from error


def _address_of(store: StoreIdentity, experiment: str) -> str | None:
    """Return the nodes' address for the client's store; None if they have it in their variable."""
    own = os.environ.get("MLFLOW_TRACKING_URI")
    for uri in filter(None, (own, store.uri)):
        with suppress(UserError):
            is_there = not (path := database_path(uri)) or path.exists()
            if is_there and Store(uri).identity(experiment) == store.identity:
                return None if uri == own else uri
    theirs = f"Their own, {fs.without_credentials(own)}, is not it. " if own else ""
    raise UserError(
        f"The cluster's nodes cannot reach the MLflow store {store.uri}. {theirs}Set "
        "tracking_uri to an address that they reach, or unset MLFLOW_TRACKING_URI to use theirs."
    )


def _refuse_sqlite(pipeline: Pipeline) -> None:
    uri = pipeline.tracking_uri or os.environ.get("MLFLOW_TRACKING_URI")
    is_sqlite = database_path(uri) if uri else not fs.is_remote(pipeline.workdir)
    if is_sqlite and (len(capacity.live_nodes()) > 1 or capacity.autoscales()):
        raise UserError(
            f"The MLflow store would be an SQLite file, {uri or 'in the work directory'}, which "
            "several nodes cannot share. Set MLFLOW_TRACKING_URI or tracking_uri to a server."
        )
