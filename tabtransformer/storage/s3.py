"""Reaching a bucket: its service, its region and the credentials, for pyarrow and for boto3."""

import os
from collections.abc import Iterator
from functools import cache, lru_cache
from typing import Any

from pyarrow.fs import AwsDefaultS3RetryStrategy, S3FileSystem

from tabtransformer.errors import OutageError, UserError

ATTEMPTS = 9  # the pauses between them double, and add up to 13 seconds
FIRST_PAUSE = 0.05

Keys = tuple[str, str, str | None]  # the access key, the secret key and the session token


def pauses() -> Iterator[float]:
    return (FIRST_PAUSE * 2**attempt for attempt in range(ATTEMPTS - 1))


def endpoint() -> str | None:
    """Return the URL of the S3 service that the environment names, or None for Amazon's."""
    return os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")


def _variables() -> tuple[tuple[str, str], ...]:
    """Return the AWS_* variables, as part of a cache's key."""
    return tuple((name, os.environ[name]) for name in sorted(os.environ) if name.startswith("AWS_"))


def _session() -> Any:
    import boto3
    from botocore.exceptions import BotoCoreError

    try:
        return boto3.Session()
    except BotoCoreError as error:
        raise UserError(f"Cannot use the AWS settings: {error}.") from error


def _config(attempts: int, **more: Any) -> Any:
    from botocore.config import Config

    retries: Any = {"mode": "standard", "total_max_attempts": attempts}
    return Config(connect_timeout=5, read_timeout=10, retries=retries, **more)


def region_of(bucket: str) -> str:
    """Return a bucket's region as the service gives it, or the environment's if it is down."""
    guess = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION") or "us-east-1"
    try:
        return _asked_region(bucket, endpoint(), guess)
    except OutageError:  # the request that follows will wait for it, or fail
        return guess


@cache
def _asked_region(bucket: str, service: str | None, guess: str) -> str:
    """Read the region from a header, which S3 sends also when it refuses the request."""
    from botocore import UNSIGNED
    from botocore.exceptions import BotoCoreError, ClientError

    config = _config(2, signature_version=UNSIGNED)
    client = _session().client("s3", guess, endpoint_url=service, config=config)
    try:
        answer = client.head_bucket(Bucket=bucket)
    except ClientError as error:
        answer = error.response
    except BotoCoreError as error:
        raise OutageError(str(error)) from error
    about = answer["ResponseMetadata"]
    if about["HTTPStatusCode"] >= 500:
        raise OutageError(f"S3 answered {about['HTTPStatusCode']}.")
    return str(about["HTTPHeaders"].get("x-amz-bucket-region") or guess)


@lru_cache(maxsize=1)
def _role(variables: object) -> Any:
    """Return credentials that renew themselves. pyarrow would ignore a profile's role."""
    import botocore.session

    session = botocore.session.Session()
    return session.get_credentials() if "role_arn" in session.get_scoped_config() else None


def role_keys() -> Keys | None:
    """Return the current keys of the role that the AWS profile assumes, if it assumes one."""
    from botocore.exceptions import BotoCoreError, ClientError

    try:
        role = _role(_variables())
        return role.get_frozen_credentials()[:3] if role else None
    except (BotoCoreError, ClientError) as error:
        raise UserError(f"Cannot use the AWS profile: {error}") from error


def filesystem(bucket: str) -> S3FileSystem:
    keys = role_keys()
    return _filesystem(endpoint(), region_of(bucket), keys, ATTEMPTS, _variables())


@lru_cache(maxsize=16)
def _filesystem(
    service: str | None, region: str, keys: Keys | None, attempts: int, variables: object
) -> S3FileSystem:
    names = "access_key", "secret_key", "session_token"
    return S3FileSystem(
        endpoint_override=service,
        region=region,
        connect_timeout=5,
        request_timeout=30,
        retry_strategy=AwsDefaultS3RetryStrategy(attempts),
        **dict(zip(names, keys or (), strict=False)),
    )


def client(bucket: str, attempts: int = ATTEMPTS) -> Any:
    """Return a boto3 client, for the conditional writes and large copies that pyarrow lacks."""
    config = _config(attempts)
    return _session().client("s3", region_of(bucket), endpoint_url=endpoint(), config=config)


def copy_in_parts(bucket: str, source: str, key: str) -> None:
    """Copy a large object that nobody else writes to."""
    own = client(bucket)
    # boto3 asks for each part only if the source's ETag still matches, which SeaweedFS denies.
    own.meta.events.register(
        "before-parameter-build.s3.UploadPartCopy",
        lambda params, **_: params.pop("CopySourceIfMatch", None),
    )
    own.copy({"Bucket": bucket, "Key": source}, bucket, key)


def options_for_delta(bucket: str) -> dict[str, str]:
    """Return the service and the credentials that pyarrow uses, as deltalake takes them."""
    options = {"AWS_REGION": region_of(bucket), "AWS_ENDPOINT_URL": endpoint()}
    options["AWS_ALLOW_HTTP"] = "true" if (endpoint() or "").startswith("http:") else None
    if credentials := _session().get_credentials():
        names = "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"
        options |= zip(names, credentials.get_frozen_credentials(), strict=False)
    else:
        options["AWS_SKIP_SIGNATURE"] = "true"
    return {name: value for name, value in options.items() if value}


def options_for_iceberg(bucket: str) -> dict[str, str]:
    """Return the service and the credentials that pyarrow uses, as pyiceberg takes them."""
    options = {"s3.region": region_of(bucket), "s3.endpoint": endpoint()}
    names = "s3.access-key-id", "s3.secret-access-key", "s3.session-token"
    options |= zip(names, role_keys() or (), strict=False)
    return {name: value for name, value in options.items() if value}
