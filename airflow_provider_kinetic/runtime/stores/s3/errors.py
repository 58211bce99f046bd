"""Translating boto3's exceptions."""

from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus

from airflow_provider_kinetic.exceptions import ConfigurationError, KineticError
from airflow_provider_kinetic.runtime.contract.retry import AccessDenied, Unavailable

# 409 is S3's answer to two conditional writes at once.
_TEMPORARY_STATUSES = (
    HTTPStatus.REQUEST_TIMEOUT,
    HTTPStatus.CONFLICT,
    HTTPStatus.TOO_MANY_REQUESTS,
)
# Errors that come with the status 400, and are not the request's fault.
_TEMPORARY_CODES = {"RequestTimeout", "BadDigest", "IncompleteBody", "IDPCommunicationError"}
_CREDENTIAL_CODES = {
    *("ExpiredToken", "ExpiredTokenException", "InvalidToken", "InvalidTokenId"),
    *("InvalidIdentityToken", "TokenRefreshRequired"),
}
_SET_CREDENTIALS = (
    "for Airflow, set aws_conn_id or its own AWS_* variables; for a job, give the connection a "
    "service_account that has a role, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY in its env"
)
_CORRECT_KEY = (
    "correct the key or its secret. Airflow's is in aws_conn_id or its own AWS_* variables, and a "
    "job's is in the connection's env or pod_override"
)


class NoSuchKey(KineticError):
    """The object does not exist. A HEAD request gives the same answer for a missing bucket."""


class PreconditionFailed(Unavailable):
    """The object exists and was not to be replaced, or it was replaced while it was read."""


@contextmanager
def s3_errors(action: str, bucket: str, endpoint: str = "") -> Iterator[None]:
    """Raise ``AccessDenied``, ``Unavailable`` or ``ConfigurationError`` for a failed request.

    :param action: What the request does, such as "read s3://bucket".
    :param endpoint: The server that is asked. Airflow and a job may have different ones.
    """
    try:
        from botocore import exceptions as boto
        from s3transfer import exceptions as transfers
    except ImportError:
        raise ConfigurationError(
            f"To {action}, Airflow needs the s3 extra; from the provider's source, run: pip "
            "install '.[s3]'"
        ) from None

    try:
        yield
    except boto.ClientError as error:
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
        fields = error.response.get("Error", {})
        code, message = str(fields.get("Code") or status), _brief(fields.get("Message") or "")
        if endpoint:
            action = f"{action} at {endpoint}"
        raise _from_response(action, bucket, status, code, message) from None
    except boto.SSLError as error:
        if "CERTIFICATE_VERIFY_FAILED" not in str(error):
            raise Unavailable(f"Cannot {action}: S3 is unavailable ({_brief(error)}).") from None
        raise ConfigurationError(
            f"Cannot {action} ({_brief(error)}); set AWS_CA_BUNDLE to a file with the server's CA "
            "certificate, for Airflow and for the job."
        ) from None
    except (
        boto.ConnectionError,
        boto.HTTPClientError,
        boto.IncompleteReadError,
        boto.FlexibleChecksumError,
        boto.CredentialRetrievalError,
        boto.MetadataRetrievalError,
        transfers.RetriesExceededError,
        transfers.S3DownloadFailedError,
        ConnectionError,
    ) as error:
        raise Unavailable(f"Cannot {action}: S3 is unavailable ({_brief(error)}).") from None
    except boto.ParamValidationError as error:
        raise ConfigurationError(f"Cannot {action} ({_brief(error)}); correct the URI.") from None
    except boto.BotoCoreError as error:
        raise AccessDenied(
            f"There are no working AWS credentials to {action} ({_brief(error)}); "
            f"{_SET_CREDENTIALS}."
        ) from None


def _from_response(action: str, bucket: str, status: int, code: str, message: str) -> KineticError:
    detail = f"{code}: {message}" if message else code
    if code == "NoSuchBucket":
        return ConfigurationError(
            f"The bucket s3://{bucket} does not exist; create it, or correct its name or the "
            "endpoint."
        )
    if code in ("NoSuchKey", "404"):
        return NoSuchKey(f"Cannot {action} ({detail}); check the bucket's name and the endpoint.")
    if status == HTTPStatus.PRECONDITION_FAILED:
        return PreconditionFailed(f"Cannot {action} ({detail}).")
    if code in ("InvalidAccessKeyId", "SignatureDoesNotMatch"):
        return AccessDenied(f"S3 does not accept the key to {action} ({detail}); {_CORRECT_KEY}.")
    if code in _CREDENTIAL_CODES:
        return AccessDenied(
            f"S3 does not accept the credentials to {action} ({detail}); {_SET_CREDENTIALS}."
        )
    if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
        return AccessDenied(
            f"S3 refused to {action} ({detail}); let Airflow and the job list the bucket, and "
            "get, put and delete its objects."
        )
    is_server_fault = status >= 500 and status != HTTPStatus.NOT_IMPLEMENTED
    if is_server_fault or status in (0, 200, *_TEMPORARY_STATUSES) or code in _TEMPORARY_CODES:
        return Unavailable(f"Cannot {action}: S3 is unavailable ({detail}).")
    return ConfigurationError(
        f"S3 could not {action} ({detail}); check the object's name, the endpoint, the region "
        "and the bucket's settings."
    )


def _brief(error: object) -> str:
    """Return an error's message as one short line."""
    return " ".join(str(error).split())[:600].rstrip(".")
