"""The flags that select served models as the systems that generate replies."""

import dataclasses
from collections.abc import Sequence

from absl import flags

from jaxsyn.cli import llm_flags
from jaxsyn.cli.command import Command
from jaxsyn.errors import UserError
from jaxsyn.evaluation import endpoint_system
from jaxsyn.evaluation.endpoint_system import EndpointSystem

_CONNECTION_FIELDS = ("reasoning_effort", "concurrency", "retries", "timeout")


class EndpointFlags:
    """The --endpoint and --endpoint_* flags of one command."""

    def __init__(self, command: Command) -> None:
        self._command = command
        self._endpoints = command.add_flag(
            flags.DEFINE_multi_string,
            "endpoint",
            [],
            "MODEL@URL of an OpenAI-compatible server, which will receive your text.",
        )
        self._key_variables = command.add_flag(
            flags.DEFINE_multi_string,
            "endpoint_key_env",
            [],
            "Environment variable of the API key. With several URLs: VARIABLE@URL.",
        )
        self._connection_flags = llm_flags.add_settings_flags(command, "endpoint", _CONNECTION_FIELDS)

    def get_systems(self, system_message: str | None) -> list[EndpointSystem]:
        """Returns a system for each --endpoint. Its label is MODEL, or MODEL@URL if two have the same MODEL."""
        flag_names = [f"endpoint_{field_name}" for field_name in ("key_env", *_CONNECTION_FIELDS)]
        if not self._endpoints.value and (specified_flags := self._command.find_specified_flags(flag_names)):
            raise UserError(f"{specified_flags[0]} requires --endpoint=MODEL@URL")
        urls = [endpoint_system.split_url_suffix(endpoint)[1] for endpoint in self._endpoints.value]
        key_variables_by_url = _assign_key_variables(self._key_variables.value, urls)
        connection_options = {field_name: flag.value for field_name, flag in self._connection_flags.items()}
        systems = [
            endpoint_system.describe_endpoint(
                endpoint, system_message=system_message, key_env=key_variables_by_url.get(url), **connection_options
            )
            for endpoint, url in zip(self._endpoints.value, urls, strict=True)
        ]
        model_names = [system.label for system in systems]
        return [
            dataclasses.replace(system, label=f"{system.label}@{system.settings.url}")
            if model_names.count(system.label) > 1
            else system
            for system in systems
        ]


def _assign_key_variables(flag_values: Sequence[str], urls: Sequence[str]) -> dict[str, str]:
    """Returns the API key's variable by URL. The error messages omit `flag_values`, which can be a key by mistake."""
    key_variables_by_url: dict[str, str] = {}
    for variable_name, url in map(endpoint_system.split_url_suffix, flag_values):
        if not url and len(set(urls)) > 1:
            raise UserError(
                "the endpoints have different URLs, so --endpoint_key_env must name the one that receives the key: "
                "--endpoint_key_env=VARIABLE@URL"
            )
        url = url or urls[0]
        if url not in urls:
            raise UserError("the URL in --endpoint_key_env=VARIABLE@URL must equal the URL of an --endpoint")
        if url in key_variables_by_url:
            raise UserError("--endpoint_key_env is specified twice for one URL")
        key_variables_by_url[url] = variable_name
    return key_variables_by_url
