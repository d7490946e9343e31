"""A mock OpenAI-compatible endpoint on the loopback interface, for errors that a real server cannot reproduce."""

import contextlib
import dataclasses
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

_SHUTDOWN_POLL_SECONDS = 0.01


@dataclasses.dataclass
class Request:
    """A received request, with lowercase header names and the decoded JSON body."""

    path: str
    headers: dict
    body: dict

    @property
    def prompt(self):
        return self.body["messages"][-1]["content"]


@dataclasses.dataclass
class Endpoint:
    """The base URL of a mock server, and the requests that it has received."""

    url: str
    requests: list


def make_completion(answer_text, finish_reason="stop", *, refusal=None, prompt_tokens=7, completion_tokens=3):
    """Returns the status code, headers and body of a successful chat completion."""
    message = {"role": "assistant", "content": answer_text, "refusal": refusal}
    usage = {"prompt_tokens": prompt_tokens, "completion_tokens": completion_tokens}
    return 200, {}, {"choices": [{"index": 0, "message": message, "finish_reason": finish_reason}], "usage": usage}


def make_error_response(status_code, message="it failed", headers=None, **error_fields):
    """Returns the status code, headers and body of an API error. The default headers request a retry after 1 ms."""
    return status_code, headers or {"retry-after-ms": "1"}, {"error": {"message": message, **error_fields}}


@contextlib.contextmanager
def serve_mock_llm(make_response):
    """Runs a mock server in a thread and yields its `Endpoint`.

    Args:
        make_response: Maps a `Request` to the answer's text, to a (status code, headers, body) tuple, or to None,
            which closes the connection without a response.
    """
    requests = []

    class MockRequestHandler(BaseHTTPRequestHandler):
        def do_POST(self):
            content_length = int(self.headers["content-length"])
            request_body = json.loads(self.rfile.read(content_length))
            request = Request(
                self.path,
                {header_name.lower(): header_value for header_name, header_value in self.headers.items()},
                request_body,
            )
            requests.append(request)
            response = make_response(request)
            if response is None:
                return
            status_code, headers, body = make_completion(response) if isinstance(response, str) else response
            body_bytes = body if isinstance(body, bytes) else json.dumps(body).encode()
            with contextlib.suppress(ConnectionError):  # the client may have timed out
                self.send_response(status_code)
                for header_name, header_value in {"content-type": "application/json", **headers}.items():
                    self.send_header(header_name, header_value)
                self.end_headers()
                self.wfile.write(body_bytes)

        def log_message(self, *arguments):
            """Disables the access log."""

    class MockServer(ThreadingHTTPServer):
        request_queue_size = 64

    with MockServer(("127.0.0.1", 0), MockRequestHandler) as server:
        threading.Thread(target=server.serve_forever, args=(_SHUTDOWN_POLL_SECONDS,), daemon=True).start()
        try:
            yield Endpoint(f"http://127.0.0.1:{server.server_port}/v1", requests)
        finally:
            server.shutdown()
