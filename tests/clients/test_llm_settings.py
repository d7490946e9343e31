"""Tests of the validation of `LlmSettings` and of its flags. They send no requests."""

import pytest

from jaxsyn.cli.command import Command
from jaxsyn.cli.llm_flags import add_llm_flags
from jaxsyn.clients.llm_settings import LlmSettings


def parse_llm_flags(*arguments):
    """Returns the exit code, and a list that contains the settings if the flags are valid."""
    command = Command("")
    parsed_settings = []
    get_settings = add_llm_flags(command)
    exit_code = command.main(lambda: parsed_settings.append(get_settings()), arguments)
    return exit_code, parsed_settings


def test_read_api_key_defaults_to_openai_api_key_only_for_openai_hosts(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-private")
    assert LlmSettings("https://api.openai.com/v1", "m").read_api_key() == "sk-private"
    for url in ("http://api.openai.com/v1", "https://api.openai.com.example/v1", "https://notapi.openai.com/v1"):
        assert LlmSettings(url, "m").read_api_key() is None


def test_llm_flags_have_no_default_endpoint(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-private")
    assert parse_llm_flags() == (0, [None])
    url = "http://127.0.0.1:8080/v1"
    actual = parse_llm_flags(f"--llm_url={url}", "--llm_model=m", "--llm_retries=1")
    assert actual == (0, [LlmSettings(url, "m", retries=1)])


@pytest.mark.parametrize(
    ("argument", "expected_message"),
    [
        ("--llm_url=", "both --llm_url and --llm_model"),
        ("--llm_url=localhost:8080", "http(s) base URL"),
        ("--llm_url=http://localhost:port", "http(s) base URL"),
        ("--llm_url=http://me:sk-private@localhost/v1", "no password"),
        ("--llm_key_env=sk-private", "is not set"),
        ("--llm_concurrency=0", "--llm_concurrency must be from 1 to 256, not 0"),
        ("--llm_timeout=0", "--llm_timeout must be positive, not 0"),
    ],
)
def test_llm_flags_reject_invalid_value_without_printing_secret(argument, expected_message, capsys):
    assert parse_llm_flags("--llm_url=http://localhost/v1", "--llm_model=m", argument) == (1, [])
    error_output = capsys.readouterr().err
    assert expected_message in error_output
    assert "sk-private" not in error_output
