"""Registering each budget's model, and moving its champion."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from tabtransformer.stages.finetune.budget import BudgetModel, BudgetPlan
from tabtransformer.stages.finetune.champion import update_champion
from tabtransformer.stages.finetune.context import FinetuneContext
from tabtransformer.storage import locking


@contextmanager
def registered_models(context: FinetuneContext) -> Iterator[list[BudgetModel]]:
    """Yield a model for each budget. No other run registers these budgets until the block ends."""
    budgets = context.pipeline.finetune.budgets
    with ExitStack() as held:
        locks = {  # in one order, so that two runs never wait for each other
            budget: held.enter_context(locking.hold(context.pipeline.lock(f"finetune-{budget}")))
            for budget in sorted(budgets, key=str)
        }
        models = []
        for budget in budgets:
            model = BudgetPlan(context, budget).find_or_fit(locks[budget])
            update_champion(model)
            models.append(model)
        yield models
