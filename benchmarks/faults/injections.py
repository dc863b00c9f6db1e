"""The faults. Each strikes a run that is training, and does what its user would do next."""

import math
import re
import signal
import sys
from collections.abc import Callable, Sequence
from random import Random

import psutil

from benchmarks.faults.runs import Run, expect
from infra.stack import NODES
from infra.stack.processes import is_alive, wait_for_end
from tabtransformer.cluster import process
from tabtransformer.errors import TEMPORARY
from tabtransformer.scoring.backbone import Backbone
from tabtransformer.storage import fs

Fault = Callable[[Run, Random], None]
LOSS_TOLERANCE = 0.01  # another number of workers sums the same gradients in another order


def _workers(run: Run) -> list[tuple[str, psutil.Process]]:
    found = [(node, each) for node in NODES for each in run.processes(node, "RayTrainWorker")]
    expect(found, "training had ended before the fault")
    return found


def _until_restart(run: Run, strike: Callable[[], object]) -> None:
    before = run.log().count("Restarting")
    strike()
    run.until(lambda: run.log().count("Restarting") > before)


def _kill_driver(run: Run) -> None:
    (driver,) = run.processes("head", "tabtransformer job")
    driver.kill()
    expect(run.status(run.started[-1]) != 0, "a killed job counts as a success")


def worker_killed(run: Run, random: Random) -> None:
    _until_restart(run, random.choice(_workers(run))[1].kill)


def node_killed(run: Run, random: Random) -> None:
    """The node stays away until the run has ended."""
    _until_restart(run, run.stack.servers[random.choice(_workers(run))[0]].kill)


def driver_killed(run: Run, random: Random) -> None:
    _kill_driver(run)
    run.start()


def other_worker_count(run: Run, random: Random) -> None:
    _kill_driver(run)
    run.start(workers=random.choice([1, 3]))


def half_written_checkpoint(run: Run, random: Random) -> None:
    """Workers die, and leave a part of the next checkpoint under its final name."""
    workers, settings = [worker for _, worker in _workers(run)], run.pipeline.pretrain
    for worker in workers:
        worker.suspend()
    (inputs,) = fs.names_in(run.pipeline.path("checkpoints"))
    folder = run.pipeline.path("checkpoints", inputs)
    newest = fs.names_in(folder)[-1]
    content = fs.read(f"{folder}/{newest}")
    step = int(newest.removeprefix("step-").partition(".")[0]) + settings.checkpoint_every
    torn = f"{folder}/step-{step:09}.safetensors"
    fs.write(torn, content[: random.randrange(len(content))])
    _until_restart(run, lambda: list(map(psutil.Process.kill, workers)))
    expect(f"Passing over {torn}" in run.log(), "the checkpoint was not passed over")


def job_stopped(run: Run, random: Random) -> None:
    """`tabtransformer stop` sends SIGTERM to the driver."""
    job = run.started[-1]
    run.jobs.stop(job)
    expect(run.status(job) == process.STATUS, "the job did not stop")
    expect("Stopped. A rerun resumes" in run.log(job), "the driver did not end cleanly")
    run.start()
    run.until(lambda: "Pretraining:" in run.log(run.started[-1]))
    expect(run.steps_lost()[-1:] == [0], "SIGTERM lost steps")


def worker_terminated(run: Run, random: Random) -> None:
    _until_restart(run, lambda: random.choice(_workers(run))[1].send_signal(signal.SIGTERM))
    expect(run.steps_lost()[-1] == 0, "SIGTERM lost steps")


def node_drained(run: Run, random: Random) -> None:
    """SIGTERM to `ray start`, as from a drained pod or a spot notice. The node stays away."""
    server = run.stack.servers[random.choice(_workers(run))[0]]
    processes = server.tree()
    _until_restart(run, processes[0].terminate)
    expect(run.steps_lost()[-1] == 0, "the drain lost steps")
    wait_for_end(processes[:1], 60)
    for each in filter(is_alive, processes):
        each.kill()


def s3_down(run: Run, random: Random) -> None:
    """For longer than a request is retried, so that a checkpoint fails."""
    before = run.log().count("does not answer")
    run.stack.servers["minio"].kill()
    try:
        run.until(lambda: run.log().count("does not answer") > before)
    finally:
        _until_restart(run, lambda: run.stack.restart("minio"))


def mlflow_down(run: Run, random: Random) -> None:
    run.stack.servers["mlflow"].kill()
    job, steps = run.started[-1], run.pipeline.pretrain.steps
    try:
        expect(run.status(job) == TEMPORARY, "the job did not report the outage")
    finally:
        run.stack.up("mlflow")
    expect(f"step {steps}/{steps}" in run.log(job), "training did not go on")
    rerun = run.start()
    expect(run.status(rerun) == 0 and "steps of" not in run.log(rerun), "the rerun trained again")


def second_run(run: Run, random: Random) -> None:
    """The first run is held still until the second has reached the work directory."""
    first, workers = run.started[-1], [worker for _, worker in _workers(run)]
    for worker in workers:
        worker.suspend()
    second = run.start()
    try:
        run.until(lambda: "Waiting for another run" in run.log(second))
    finally:
        for worker in workers:
            worker.resume()
    expect(run.status(first) == 0 and run.status(second) == 0, "one of the runs failed")
    expect("steps of" not in run.log(second), "both runs trained")


FAULTS: dict[str, Fault] = {
    fault.__name__.replace("_", "-"): fault
    for fault in (
        *(worker_killed, node_killed, driver_killed, other_worker_count, half_written_checkpoint),
        *(job_stopped, worker_terminated, node_drained, s3_down, mlflow_down, second_run),
    )
}


def trial(run: Run, faults: Sequence[Fault], seed: str, reference: Backbone) -> int:
    """Inject the faults in turn, hold the result against an unharmed run's, return steps lost."""
    random, settings = Random(seed), run.pipeline.pretrain
    moments = range(settings.checkpoint_every + 1, settings.steps * 6 // 10)
    run.start()
    for fault, step in zip(faults, sorted(random.sample(moments, len(faults))), strict=True):
        run.until_step(step)
        fault(run, random)
    return _judged(run, faults, reference)


def storm(run: Run, count: int, seed: str, reference: Backbone) -> int:
    """Inject so many random faults into one run, with a checkpoint between any two."""
    random, every = Random(seed), run.pipeline.pretrain.checkpoint_every
    kinds = [f for f in FAULTS.values() if f not in (other_worker_count, mlflow_down, second_run)]
    faults = random.sample(kinds * math.ceil(count / len(kinds)), count)
    run.start()
    for fault in faults:
        run.until(lambda: "Pretraining:" in run.log(run.started[-1]))
        resumed = re.findall(r"resuming after step (\d+)", run.log(run.started[-1])) or ["0"]
        run.until_step((int(resumed[-1]) // every + 1) * every + random.randrange(1, every // 2))
        print(f"  {fault.__name__}, after resuming from {resumed[-1]}", file=sys.stderr)
        fault(run, random)
        run.stack.restart(*NODES)
    return _judged(run, faults, reference)


def _judged(run: Run, faults: Sequence[Fault], reference: Backbone) -> int:
    settings = run.pipeline.pretrain
    backbone, lost = run.backbone(), run.steps_lost()
    expect(run.never_rewound(), "the steps went back, with no restart")
    expect(max(lost, default=0) <= settings.checkpoint_every, "more than one interval was lost")
    if other_worker_count in faults:
        for key, curve in reference.pretraining["curves"].items():
            (step, loss), (its_step, its_loss) = curve[-1], backbone.pretraining["curves"][key][-1]
            is_near = "held_out" not in key or abs(its_loss / loss - 1) < LOSS_TOLERANCE
            expect(step == its_step and is_near, f"{key} ends at {its_loss}, not {loss}")
    else:
        ours, theirs = backbone.encoders.state_dict(), reference.encoders.state_dict()
        expect(all(ours[name].equal(theirs[name]) for name in theirs), "the weights differ")
    return sum(lost)
