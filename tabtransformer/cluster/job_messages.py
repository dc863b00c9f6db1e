"""What a client and its jobs tell each other, as JSON. Both run the same code."""

from pydantic import BaseModel


class StoreIdentity(BaseModel):
    """The client's MLflow store, which the nodes may know by another address."""

    uri: str
    identity: str


class CheckRequest(BaseModel):
    purpose: str  # a stage, or `schedule`
    store: StoreIdentity | None


class BudgetSummary(BaseModel):
    """A budget's line in the table of `schedule`."""

    model: str = ""
    score: str = ""
    champion: str = ""


class BudgetState(BaseModel):
    inputs: str = ""
    summary: BudgetSummary | None = None  # None if it needs a job


class SchedulePlan(BaseModel):
    backbone: str  # pinned to one version
    budgets: dict[str, BudgetState]


class CheckAnswer(BaseModel):
    tracking_uri: str | None  # the nodes' address for the client's store
    warnings: list[str] = []
    schedule: SchedulePlan | None = None


class StageAnswer(BaseModel):
    budgets: dict[str, BudgetSummary] = {}
