"""Runs a llama.cpp server on the loopback interface. `.ci/install-llama-cpp` installs the server and the converter."""

import contextlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

import pytest

_STARTUP_TIMEOUT_SECONDS = 180
_LISTENING_PATTERN = re.compile(r"listening on (http://127\.0\.0\.1:\d+)\s")


def require_llama_cpp():
    """Returns the paths of the server and the converter, or skips the test if either is missing."""
    server_path = shutil.which("llama-server")
    converter_path = os.environ.get("JAXSYN_GGUF_CONVERTER")
    if not (server_path and converter_path):
        pytest.skip("requires llama-server on PATH and JAXSYN_GGUF_CONVERTER; see .ci/install-llama-cpp")
    return server_path, converter_path


def convert_to_gguf(model_directory, gguf_path, output_type="f16"):
    """Converts a Hugging Face model with llama.cpp's converter, and returns `gguf_path`."""
    _, converter_path = require_llama_cpp()
    command = [sys.executable, converter_path, model_directory, "--outfile", gguf_path, "--outtype", output_type]
    completed_process = subprocess.run(command, capture_output=True, text=True)
    assert completed_process.returncode == 0, completed_process.stderr[-3000:]
    return gguf_path


def run_server(gguf_path, *server_arguments):
    """Returns `run_server_command` for `gguf_path`, with the additional `server_arguments`."""
    server_path, _ = require_llama_cpp()
    return run_server_command([server_path, "--model", gguf_path, "--jinja", *server_arguments])


@contextlib.contextmanager
def run_server_command(command, **popen_options):
    """Starts `command`, which takes llama-server's flags, on a free port. Yields the base URL, which ends in /v1."""
    command = [*command, "--host", "127.0.0.1", "--port", "0", "--ctx-size", "2048"]
    # llama.cpp's threads busy-wait for each other, so --threads above 1 is slow under CPU contention.
    command += ["--threads", "1", "--parallel", "1"]
    with (
        tempfile.NamedTemporaryFile() as log_file,
        subprocess.Popen(command, stdout=log_file, stderr=log_file, **popen_options) as process,
    ):
        try:
            yield _wait_for_server(process, Path(log_file.name)) + "/v1"
        finally:
            process.kill()


def _wait_for_server(process, log_path):
    """Returns the server's URL once its health check succeeds."""
    url_opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    deadline = time.monotonic() + _STARTUP_TIMEOUT_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        if url_match := _LISTENING_PATTERN.search(log_path.read_text(errors="replace")):
            with contextlib.suppress(OSError), url_opener.open(f"{url_match[1]}/health", timeout=5):
                return url_match[1]
        time.sleep(0.1)
    pytest.fail(
        f"llama-server exited or did not start within {_STARTUP_TIMEOUT_SECONDS} seconds:\n"
        f"{log_path.read_text(errors='replace')[-3000:]}"
    )
