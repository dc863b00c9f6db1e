"""A client of a Ray cluster's Jobs API, which runs this package's commands there."""

import os
import shlex
import shutil
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import quote, urlsplit

from ray.exceptions import AuthenticationError
from ray.job_submission import JobDetails, JobStatus

from tabtransformer.cluster import process, ray_internals
from tabtransformer.cluster.joblog import JobLog
from tabtransformer.errors import TEMPORARY, OutageError, UserError

CHECK = "check"  # the title of a job that only checks, which `status` does not list
STOP_SECONDS = 60  # Ray's default of 3 is too short for a checkpoint
POLL_SECONDS = 1
OUTAGE_SECONDS = 120
LOG_ATTEMPTS = 3


def jobs_address(given: str | None) -> str:
    """Return the URL of the Jobs API: the one given, or else the one in Ray's variables."""
    from_ray = os.environ.get("RAY_ADDRESS", "")
    address = given or os.environ.get("RAY_API_SERVER_ADDRESS")
    if not address and "://" in from_ray:
        address = from_ray
    if not address:
        raise UserError("Give --address, the URL of the Ray dashboard, as in http://HEAD:8265.")
    if "@" in address:
        raise UserError("Give Ray's token in RAY_AUTH_TOKEN: addresses end up in logs.")
    url = address if "://" in address else f"http://{address}"
    with suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return url.rstrip("/")
    raise UserError(f"{address} is not the URL of a Ray dashboard, such as http://HEAD:8265.")


def exit_status(job: JobDetails) -> int:
    """Return a job's exit status as a shell would give it, or 0 if it has not ended."""
    if job.status == JobStatus.STOPPED:
        return process.STATUS
    # With no status of its own, a job has lost its node, or has waited too long for one.
    code = job.driver_exit_code or TEMPORARY * (job.status == JobStatus.FAILED)
    return code if code >= 0 else 128 - code


def failure(job: JobDetails, its_log: JobLog) -> str:
    """Return why a job did not succeed, from its log if that has the reason."""
    if job.status == JobStatus.STOPPED:
        return "It was stopped."
    if its_log.error:
        return its_log.error
    if job.driver_exit_code:
        last_words = "".join(its_log.progress[-1:])
        return f"It ended with status {exit_status(job)}, after: {last_words}"
    return (job.message or "It failed.").strip().partition("\n")[0]


class Jobs:
    """The jobs of the cluster whose dashboard is at an address."""

    def __init__(self, address: str | None) -> None:
        self.address = jobs_address(address)
        with self._explaining(), process.environment({"RAY_API_SERVER_ADDRESS": self.address}):
            try:
                self._client = ray_internals.job_client(self.address)
            except (RuntimeError, KeyError, TypeError) as error:  # another kind of server
                raise ConnectionError from error

    @contextmanager
    def _explaining(self, job: str | None = None) -> Iterator[None]:
        """Turn the errors of Ray's client into messages that name the cluster."""
        try:
            yield
        except AuthenticationError as error:
            raise UserError(
                f"The Ray cluster at {self.address} needs its token: set RAY_AUTH_TOKEN to it. "
                "For a cluster that has none, set RAY_AUTH_MODE=disabled."
            ) from error
        except OSError as error:
            response = getattr(error, "response", None)
            if response is None:
                raise OutageError(
                    f"No Ray dashboard answers at {self.address}. Its port is usually 8265."
                ) from error
            if job and response.status_code == 404:
                raise UserError(f"There is no job {job!r} at {self.address}.") from error
            cause = response.text.strip().rpartition("\n")[2][:300]
            kind = OutageError if response.status_code >= 500 else UserError
            raise kind(f"{self.address} answered {response.status_code}: {cause}") from error

    def ship(
        self,
        name: str,
        title: str,
        arguments: Sequence[str],
        write: Callable[[Path], None],
        cpus: int = 0,
        metadata: Mapping[str, str] | None = None,
    ) -> str:
        """Run `tabtransformer ARGUMENTS` in a folder that `write` fills, and return the job's id.

        The job gets this package's code, and none of this process's variables.
        """
        variables = {"RAY_JOB_STOP_WAIT_TIME_S": str(STOP_SECONDS)}
        if cpus:
            variables |= dict.fromkeys(("OMP_NUM_THREADS", "POLARS_MAX_THREADS"), str(cpus))
        package = Path(__file__).parents[1]
        with tempfile.TemporaryDirectory(prefix="tt-job-") as folder, self._explaining():
            caches = shutil.ignore_patterns("__pycache__")
            shutil.copytree(package, Path(folder, package.name), ignore=caches)
            write(Path(folder))
            size = sum(path.stat().st_size + 200 for path in Path(folder).rglob("*"))  # as a zip
            if size > (most := ray_internals.MOST_UPLOAD_BYTES):
                raise UserError(
                    f"The job would bring {size >> 20:,} MiB along, but Ray takes at most "
                    f"{most >> 20}. Run the command on a node of the cluster, with "
                    "RAY_ADDRESS=auto, and --ray in place of --address."
                )
            return self._client.submit_job(
                # With `exec`, a stop reaches the driver and not a shell around it.
                entrypoint=shlex.join(["exec", "python", "-m", package.name, *arguments]),
                submission_id=f"{name}-{title}-{uuid.uuid4().hex[:8]}",
                runtime_env={"working_dir": folder, "env_vars": variables},
                metadata={"pipeline": name, "title": title, **(metadata or {})},
                entrypoint_num_cpus=cpus or None,
            )

    def details(self, job: str) -> JobDetails:
        with self._explaining(job):
            return self._client.get_job_info(quote(job, safe=""))

    def all(self) -> list[JobDetails]:
        """Return the jobs that this package submitted, oldest first, leaving out the checks."""
        with self._explaining():
            jobs = self._client.list_jobs()
        jobs = [job for job in jobs if (job.metadata or {}).get("title", CHECK) != CHECK]
        return sorted(jobs, key=lambda job: job.start_time or 0)

    def log(self, job: str) -> JobLog:
        with self._explaining(job):
            return JobLog.parse(self._client.get_job_logs(quote(job, safe="")))

    def last_log(self, job: str) -> JobLog:
        """Return the log of a job that has ended. It is empty if it was lost with its node."""
        for _ in range(LOG_ATTEMPTS):
            with suppress(OutageError):
                return self.log(job)
            time.sleep(POLL_SECONDS)
        return JobLog.parse("")

    def stop(self, job: str) -> JobDetails:
        """Ask a job to stop, and wait until it has."""
        with self._explaining(job):
            self._client.stop_job(quote(job, safe=""))
        return self.wait(job)

    def wait(self, job: str, meanwhile: Callable[[], None] = lambda: None) -> JobDetails:
        """Wait for a job's end, also through a short loss of the connection."""
        answered = time.monotonic()
        while True:
            try:
                if (details := self.details(job)).status.is_terminal():
                    return details
                answered = time.monotonic()
                meanwhile()
            except OutageError as error:
                if time.monotonic() > answered + OUTAGE_SECONDS:
                    raise OutageError(f"{error}\nThe job {job} may still be running.") from error
            time.sleep(POLL_SECONDS)

    def follow(self, job: str, show: Callable[[str], None]) -> tuple[JobDetails, JobLog]:
        """Pass on each line of a job's progress, until its end."""
        shown = 0

        def catch_up(so_far: JobLog) -> None:
            nonlocal shown
            for line in so_far.progress[shown:]:
                show(line)
                shown += 1

        details = self.wait(job, lambda: catch_up(self.log(job)))
        catch_up(last := self.last_log(job))
        return details, last
