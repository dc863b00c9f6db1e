"""What the jobs of `submit`, `schedule` and `predict` run. Client and job have the same code."""

import json

from tabtransformer.cli import scoring
from tabtransformer.cli.arguments import PipelineFile
from tabtransformer.cluster import joblog


@joblog.recording_errors()
def preflight(file: PipelineFile, request: str) -> None:
    from tabtransformer.cluster.job_messages import CheckRequest
    from tabtransformer.config.pipeline_file import load_pipeline
    from tabtransformer.stages.preflight.stage import preflight

    answer = preflight(load_pipeline(file), CheckRequest.model_validate_json(request))
    joblog.print_answer(answer.model_dump_json())


@joblog.recording_errors()
def job(stage: str, file: PipelineFile) -> None:
    from tabtransformer.cli import display
    from tabtransformer.cluster.job_messages import StageAnswer
    from tabtransformer.config.pipeline_file import load_pipeline
    from tabtransformer.stages import pipeline
    from tabtransformer.stages.preflight.schedule_plan import summarise

    outcome = getattr(pipeline, stage)(load_pipeline(file))
    if stage == "vocab":
        joblog.start_results()
        display.print_roles(outcome)
        return
    budgets = {str(result.budget): summarise(result, outcome.store) for result in outcome.results}
    joblog.start_results()
    display.print_outcome(outcome)
    joblog.print_answer(StageAnswer(budgets=budgets).model_dump_json())


@joblog.recording_errors()
def select_job(file: PipelineFile, count: int, random: int, output: str) -> None:
    from tabtransformer.cli import display
    from tabtransformer.config.pipeline_file import load_pipeline
    from tabtransformer.stages.select.stage import select

    chosen = select(load_pipeline(file), count, random, output)
    joblog.start_results()
    display.print_round(chosen)


@joblog.recording_errors()
def score_job(folder: str, request: str) -> None:
    from tabtransformer.registry.loading import load_either
    from tabtransformer.stages.scoring.stage import Request, score_files

    asked = Request.of(**json.loads(request))
    count, unseen = score_files(load_either(folder), asked, on_ray=True)
    scoring.show_unseen(unseen)
    joblog.start_results()
    scoring.show_written(count, asked.output)
