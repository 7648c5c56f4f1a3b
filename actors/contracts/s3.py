"""How a bucket is reached: with or without credentials, in which region, and at which address."""

import os
from typing import Any, NamedTuple

from feedbench.actors.contracts.imitation import BUCKET
from feedbench.actors.contracts.store_errors import StoreError, explain

Environment = tuple[tuple[str, str], ...]


class S3Access(NamedTuple):
    anonymous: bool  # no credentials were found, so requests go unsigned, which a public bucket allows
    region: str
    endpoint: str | None  # of a store that is not Amazon's

    def for_s3fs(self) -> dict[str, Any]:
        return {"anon": self.anonymous, "endpoint_url": self.endpoint, "client_kwargs": {"region_name": self.region}}


# Plain values and no clients, so that a forked worker can use what its parent found.
_known: dict[tuple[str, Environment], S3Access] = {}


def is_s3(location: str) -> bool:
    return location.startswith(("s3://", "s3a://"))


def keys_for_other_processes(location: str) -> dict[str, str]:
    """An imitated store's key is known only to its trial's ranks. Real credentials are never handed on."""
    if not location.startswith(f"s3://{BUCKET}/"):
        return {}
    return {"access_key": os.environ["AWS_ACCESS_KEY_ID"], "secret_key": os.environ["AWS_SECRET_ACCESS_KEY"]}


def environment() -> Environment:
    """The variables that steer botocore. Whatever is cached holds only while they stay the same."""
    return tuple((name, os.environ[name]) for name in os.environ if name.startswith("AWS_"))


def access(location: str) -> S3Access:
    """The first call for a bucket makes one request. Make it before forking workers, and they make none."""
    bucket = location.partition("://")[2].partition("/")[0]
    key = bucket, environment()
    if key in _known:
        return _known[key]
    client, configured = _connect(location)
    try:
        headers = _bucket_headers(client, bucket) if bucket else {}
    finally:
        client.close()
    if headers is None:  # the request that follows will say why; the next call asks again
        return configured
    _known[key] = configured._replace(region=headers.get("x-amz-bucket-region") or configured.region)
    return _known[key]


def _connect(location: str) -> tuple[Any, S3Access]:
    import botocore.session
    from botocore.config import Config

    try:
        session = botocore.session.Session()
        anonymous = session.get_credentials() is None
        region = os.environ.get("AWS_REGION") or session.get_config_variable("region") or "us-east-1"
        config = Config(
            signature_version=botocore.UNSIGNED if anonymous else None,
            connect_timeout=5,
            read_timeout=15,
            retries={"total_max_attempts": 1},
        )
        client = session.create_client("s3", region_name=region, config=config)
    except Exception as error:  # a missing profile, half a key, an endpoint that is no URL
        raise StoreError(f"cannot use {location}: {explain(error).rstrip('.')}. Check the AWS settings.") from error
    address = client.meta.endpoint_url  # a profile may name it, as well as a variable
    named = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
    return client, S3Access(anonymous, region, address if named or ".amazonaws.com" not in address else None)


def _bucket_headers(client: Any, bucket: str) -> dict[str, str] | None:
    """Even a refusal or a redirect names the bucket's region. None where the store is out of order."""
    from botocore.exceptions import BotoCoreError, ClientError

    try:
        answer = client.head_bucket(Bucket=bucket)["ResponseMetadata"]
    except ClientError as error:
        answer = error.response.get("ResponseMetadata", {})
    except BotoCoreError:
        return None
    return answer.get("HTTPHeaders", {}) if answer.get("HTTPStatusCode", 500) < 500 else None
