"""Which budgets `schedule` must start a job for."""

from tabtransformer.cluster.job_messages import BudgetState, BudgetSummary, SchedulePlan
from tabtransformer.config.schema import Pipeline
from tabtransformer.errors import UserError
from tabtransformer.evaluation.methods import Methods
from tabtransformer.evaluation.metrics import metrics_of
from tabtransformer.evaluation.results import BudgetResult, Report
from tabtransformer.registry.store import Store
from tabtransformer.stages.finetune.budget import BudgetPlan
from tabtransformer.stages.finetune.champion import has_challenged
from tabtransformer.stages.finetune.context import FinetuneContext, read_labels
from tabtransformer.stages.report.compare import methods_to_compare, scoring_inputs
from tabtransformer.stages.report.result_files import RESULTS, read_result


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
