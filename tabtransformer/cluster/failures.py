"""A user's mistake that surfaced inside a Ray task or worker, as the message it was raised with."""

from collections.abc import Iterator
from contextlib import contextmanager

from ray.exceptions import RayTaskError

from tabtransformer.errors import UserError


def _user_error_in(error: BaseException) -> UserError | None:
    if isinstance(error, UserError) and not isinstance(error, RayTaskError):
        return error
    # Ray's tasks keep the original as `cause`, and Ray Train's workers as `_base_exc`.
    inner = [getattr(error, name, None) for name in ("cause", "_base_exc", "__cause__")]
    inner += getattr(error, "worker_failures", {}).values()
    found = (_user_error_in(cause) for cause in inner if isinstance(cause, BaseException))
    return next(filter(None, found), None)


@contextmanager
def unwrapped() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Ray's errors and Ray Train's share no narrower class
        if user_error := _user_error_in(error):
            raise user_error from None
        raise
