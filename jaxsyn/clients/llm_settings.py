"""The connection settings of an OpenAI-compatible chat endpoint."""

import dataclasses
import os
import re
from urllib.parse import urlsplit

from jaxsyn.errors import UserError

MAX_CONCURRENCY = 256
_API_KEY_PATTERN = re.compile(r"[!-~]+")  # printable ASCII without spaces, so valid in an HTTP header


@dataclasses.dataclass(frozen=True)
class LlmSettings:
    """The values of the `--llm_*` flags. No field contains the API key, so logging or saving them is safe.

    Attributes:
        url: The endpoint's base URL.
        model: The name of the served model.
        key_env: The name of the environment variable that contains the API key.
        max_tokens: The maximum number of tokens per answer, including reasoning tokens.
        reasoning_effort: The request parameter of the same name, or None to omit it.
        concurrency: The maximum number of simultaneous requests.
        retries: The maximum number of retries per request after a transient error.
        timeout: The timeout per request, in seconds.
        cache: The cache directory, or None for the default cache directory.
    """

    url: str
    model: str
    key_env: str | None = None
    max_tokens: int = 2048
    reasoning_effort: str | None = None
    concurrency: int = 8
    retries: int = 5
    timeout: float = 300.0
    cache: str | None = None

    def __post_init__(self) -> None:
        self._check_base_url()
        if not self.model:
            raise UserError(
                f"{self.get_flag('model')} is empty; specify the name of the model that the endpoint serves"
            )
        if not 1 <= self.concurrency <= MAX_CONCURRENCY:
            raise UserError(
                f"{self.get_flag('concurrency')} must be from 1 to {MAX_CONCURRENCY}, not {self.concurrency}"
            )
        if self.max_tokens < 1:
            raise UserError(f"{self.get_flag('max_tokens')} must be positive, not {self.max_tokens}")
        if not self.timeout > 0:
            raise UserError(f"{self.get_flag('timeout')} must be positive, not {self.timeout}")
        if self.retries < 0:
            raise UserError(f"{self.get_flag('retries')} must be 0 or more, not {self.retries}")
        self.read_api_key()

    def get_flag(self, field_name: str) -> str:
        """Returns the flag that sets `field_name`, for error messages."""
        return f"--llm_{field_name}"

    @property
    def is_openai(self) -> bool:
        """Whether `url` is an HTTPS URL of api.openai.com or one of its subdomains."""
        url_parts = urlsplit(self.url)
        return url_parts.scheme == "https" and f".{url_parts.hostname}".endswith(".api.openai.com")

    def read_api_key(self) -> str | None:
        """Returns the API key from the variable `key_env`, which defaults to OPENAI_API_KEY only if `is_openai`."""
        variable_name = self.key_env or ("OPENAI_API_KEY" if self.is_openai else None)
        if variable_name is None:
            return None
        api_key = os.environ.get(variable_name, "").strip()
        if not _API_KEY_PATTERN.fullmatch(api_key):
            # The message omits `key_env`, because the user may have passed the key itself.
            variable_description = (
                f"the environment variable named by {self.get_flag('key_env')}" if self.key_env else variable_name
            )
            raise UserError(f"{variable_description} is not set to an API key")
        return api_key

    def _check_base_url(self) -> None:
        """Raises `UserError` for an invalid `url`. The messages omit `url`, which can contain a credential."""
        try:
            url_parts = urlsplit(self.url)
            is_valid = url_parts.scheme in ("http", "https") and url_parts.hostname and url_parts.port != 0
        except ValueError:
            is_valid = False
        if not is_valid:
            raise UserError(f"{self.get_flag('url')} must be an http(s) base URL, such as http://127.0.0.1:8080/v1")
        if "@" in url_parts.netloc or url_parts.query or url_parts.fragment:
            raise UserError(
                f"{self.get_flag('url')} must contain no password, query or fragment; pass the API key's variable with "
                f"{self.get_flag('key_env')}"
            )


class EndpointSettings(LlmSettings):
    """The values of the `--endpoint*` flags, which describe an evaluated system rather than a judge or an editor."""

    def get_flag(self, field_name: str) -> str:
        """Returns the flag that sets `field_name`, or the part of --endpoint that does."""
        endpoint_parts = {"url": "the URL of --endpoint", "model": "the MODEL of --endpoint"}
        return endpoint_parts.get(field_name, f"--endpoint_{field_name}")
