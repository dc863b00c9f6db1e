"""What went wrong inside a Ray task or worker, as the error that it was raised as."""

from collections.abc import Iterator
from contextlib import contextmanager

from ray.exceptions import RayTaskError

from tabtransformer.cluster import ray_internals
from tabtransformer.errors import UserError


def _causes(error: BaseException) -> Iterator[BaseException]:
    """Yield an error and all that led to it, outermost first."""
    if not isinstance(error, RayTaskError):  # that is a copy of its cause, with another message
        yield error
    for inner in ray_internals.inner_errors(error):
        yield from _causes(inner)


def root_cause(error: BaseException) -> str:
    """Return one line about the innermost error."""
    *_, innermost = error, *_causes(error)
    return str(innermost).strip().partition("\n")[0] or type(innermost).__name__


@contextmanager
def unwrapped() -> Iterator[None]:
    """Raise a user's mistake with the message that it was raised with."""
    try:
        yield
    except Exception as error:  # Ray's errors and Ray Train's share no narrower class
        for cause in _causes(error):
            if isinstance(cause, UserError):
                raise cause from None
        raise
