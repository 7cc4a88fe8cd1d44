"""Connecting to object storage with obstore, and making up for what obstore leaves out on S3.

obstore does not read the profiles in ``~/.aws``, does not find a bucket's region, and reports a
missing key as a denial if the reader may not list the bucket.
"""

import importlib.util
import os
import re
import urllib.error
import urllib.request
from datetime import timedelta
from typing import Any
from urllib.parse import urlsplit

from obstore.exceptions import PermissionDeniedError
from obstore.store import from_url

from ortcache.config.settings import Remote

_ANY_REGION = "https://s3.amazonaws.com"
_WRONG_REGION = re.compile("redirect without LOCATION|AuthorizationHeaderMalformed")
_ENDPOINT = re.compile(r"(\w+_)?endpoint(_url)?")
# By scheme, the variables that count before an option, and those that count after it.
_ENDPOINT_VARIABLES: dict[str, tuple[tuple[str, ...], tuple[str, ...]]] = {
    "s3": (("AWS_ENDPOINT_URL_S3",), ("AWS_ENDPOINT_URL", "AWS_ENDPOINT")),
    "az": ((), ("AZURE_STORAGE_ENDPOINT", "AZURE_ENDPOINT")),
}
# obstore counts its timeouts from the start of a request, which would abort the transfer of a large
# file and leave it without a retry. The daemon watches the progress instead.
_NO_LIMIT = timedelta(days=1)


def open_store(settings: Remote, region: str | None, *, limits_requests: bool) -> Any:
    """With ``limits_requests``, a request may take remote.timeout, since no daemon watches it."""
    assert settings.url
    options: dict[str, Any] = dict(settings.options)
    timeout = timedelta(seconds=settings.timeout)
    limit = timeout if limits_requests else _NO_LIMIT
    client: Any = {"connect_timeout": timeout, "timeout": limit}
    allows_http = _is_true(options.pop("allow_http", False))
    if allows_http or str(_endpoint(settings)).lower().startswith("http://"):
        client["allow_http"] = True
    if region:
        options = {k: v for k, v in options.items() if not k.endswith("region")}
        options["region"] = region
    if settings.url.startswith("s3://") and (provider := _from_profile(options)):
        options["credential_provider"] = provider
    retries: Any = {"max_retries": 2, "retry_timeout": limit}
    return from_url(settings.url, client_options=client, retry_config=retries, **options)


def is_absent(error: Exception, *, may_list: bool) -> bool:
    """Whether the error means that the object does not exist.

    S3 answers AccessDenied for a missing key if the caller may not list the bucket. Bad credentials
    have other codes. The answer to a HEAD has no code, so a GET must have ruled those out first.
    """
    if isinstance(error, FileNotFoundError):
        return not re.search("NoSuchBucket|ContainerNotFound", str(error))
    text = str(error)
    code = re.search(r"<Code>(\w+)</Code>", text)
    is_denied = code[1] == "AccessDenied" if code else "HEAD" in text
    return isinstance(error, PermissionDeniedError) and is_denied and not may_list


def right_region(settings: Remote, error: Exception) -> str | None:
    """Ask for the bucket's region, if the error says that the request went to the wrong one."""
    if not (str(settings.url).startswith("s3://") and _WRONG_REGION.search(str(error))):
        return None
    endpoint = _endpoint(settings) or _ANY_REGION
    address = f"{endpoint.rstrip('/')}/{urlsplit(settings.url).netloc!s}"
    try:
        request = urllib.request.Request(address, method="HEAD")
        with urllib.request.urlopen(request, timeout=settings.timeout) as answer:
            headers = answer.headers
    except urllib.error.HTTPError as refusal:  # it names the region all the same
        headers = refusal.headers
    except OSError:
        return None
    region: str = headers.get("x-amz-bucket-region", "")
    return region if re.fullmatch(r"[\w-]+", region) else None


def _endpoint(settings: Remote) -> str | None:
    """The endpoint that obstore uses. S3's own variable goes even before the option."""
    options = (value for name, value in settings.options.items() if _ENDPOINT.fullmatch(name))
    first, others = _ENDPOINT_VARIABLES.get(urlsplit(str(settings.url)).scheme, ((), ()))
    found = (*map(os.environ.get, first), *options, *map(os.environ.get, others))
    return next((str(one) for one in found if one), None)


def _from_profile(options: dict[str, Any]) -> Any:
    """Return boto3's credentials from ``~/.aws``, unless others are given or none are needed."""
    has_key = "AWS_ACCESS_KEY_ID" in os.environ or any("access_key" in name for name in options)
    unsigned = options.get("skip_signature", os.environ.get("AWS_SKIP_SIGNATURE"))
    if has_key or _is_true(unsigned):
        return None
    if not (os.path.isdir(os.path.expanduser("~/.aws")) and importlib.util.find_spec("boto3")):
        return None
    from obstore.auth.boto3 import Boto3CredentialProvider

    try:
        return Boto3CredentialProvider()
    except ValueError:  # no profile has credentials
        return None


def _is_true(option: object) -> bool:
    return str(option).lower() in ("true", "1", "yes", "y", "on")
