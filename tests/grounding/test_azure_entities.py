"""Tests of the Azure recognizer with the real SDK and a loopback mock of the Language API, version 2023-04-01."""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from jaxsyn.errors import UserError
from jaxsyn.grounding.entities import load_recogniser
from jaxsyn.grounding.verdicts import Entity

pytest.importorskip("azure.ai.textanalytics")

API_KEY = "made-up-key"
TIMESTAMP = "2024-01-01T00:00:00Z"
# Each vocabulary maps a word to its category and confidence score.
HEALTH_VOCABULARY = {
    "ibuprofen": ("MedicationName", 0.75),
    "rash": ("SymptomOrSign", 0.74),
    "daily": ("Frequency", 1.0),
}
GENERAL_VOCABULARY = {"600": ("Quantity", 0.8), "Andrew": ("Person", 1.0)}


def analyze_documents(documents, vocabulary):
    """Returns the API's `results` object, with an entity for each occurrence of a word of `vocabulary`."""
    results = {"documents": [], "errors": [], "modelVersion": "2023-04-01"}
    for document in documents:
        if not document["text"].strip() or "unreadable" in document["text"]:
            error = {"code": "InvalidArgument", "message": "Invalid document in request."}
            results["errors"].append({"id": document["id"], "error": error})
            continue
        entities = [
            {"text": word, "offset": match.start(), "length": len(word), "category": category, "confidenceScore": score}
            for word, (category, score) in vocabulary.items()
            for match in re.finditer(word, document["text"])
        ]
        results["documents"].append({"id": document["id"], "entities": entities, "relations": [], "warnings": []})
    return results


class LanguageApiHandler(BaseHTTPRequestHandler):
    """A mock of the entity recognition and health job endpoints that enforces their size limits."""

    def do_POST(self):
        request_body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.request_bodies.append(request_body)
        if (api_key := self.headers["Ocp-Apim-Subscription-Key"]) != API_KEY:
            return self.send_json(401, {"error": {"code": "401", "message": f"Access denied for {api_key}"}})
        if self.server.pending_rate_limit_count:
            self.server.pending_rate_limit_count -= 1
            return self.send_json(429, {"error": {"code": "429", "message": "Rate limit"}}, {"Retry-After": "0"})
        documents = request_body["analysisInput"]["documents"]
        text_lengths = [len(document["text"]) for document in documents]
        is_within_general_limits = len(documents) <= 5 and max(text_lengths) <= 5120
        if self.path == "/language/:analyze-text?api-version=2023-04-01" and is_within_general_limits:
            results = analyze_documents(documents, GENERAL_VOCABULARY)
            return self.send_json(200, {"kind": "EntityRecognitionResults", "results": results})
        is_within_health_limits = len(documents) <= 25 and sum(text_lengths) <= 125_000
        if self.path == "/language/analyze-text/jobs?api-version=2023-04-01" and is_within_health_limits:
            job_id = len(self.server.request_bodies) - 1
            job_url = f"{self.server.url}/language/analyze-text/jobs/{job_id}?api-version=2023-04-01"
            return self.send_json(202, {}, {"Operation-Location": job_url})
        return self.send_json(400, {"error": {"code": "InvalidRequest", "message": "Size limit exceeded"}})

    def do_GET(self):
        job_id = re.search(r"/jobs/(\d+)", self.path)[1]
        documents = self.server.request_bodies[int(job_id)]["analysisInput"]["documents"]
        task_result = {
            "kind": "HealthcareLROResults",
            "status": "succeeded",
            "lastUpdateDateTime": TIMESTAMP,
            "results": analyze_documents(documents, HEALTH_VOCABULARY),
        }
        task_summary = {"completed": 1, "failed": 0, "inProgress": 0, "total": 1, "items": [task_result]}
        timestamps = dict.fromkeys(("createdDateTime", "lastUpdatedDateTime", "expirationDateTime"), TIMESTAMP)
        self.send_json(200, {"jobId": job_id, "status": "succeeded", "errors": [], "tasks": task_summary, **timestamps})

    def send_json(self, status_code, payload, extra_headers=None):
        response_body = json.dumps(payload).encode()
        headers = {"Content-Type": "application/json", "Content-Length": len(response_body), **(extra_headers or {})}
        self.send_response(status_code)
        for header_name, header_value in headers.items():
            self.send_header(header_name, str(header_value))
        self.end_headers()
        self.wfile.write(response_body)

    def log_message(self, *_):
        pass


@pytest.fixture
def mock_server(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), LanguageApiHandler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.request_bodies = []
        server.pending_rate_limit_count = 0
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        monkeypatch.setenv("AZURE_LANGUAGE_ENDPOINT", server.url)
        monkeypatch.setenv("AZURE_LANGUAGE_KEY", API_KEY)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield server
        server.shutdown()


def test_extract_entities_filters_by_category_and_confidence(mock_server):
    mock_server.pending_rate_limit_count = 1
    actual_entities = load_recogniser("azure").extract_entities(
        [" ", "Andrew 🙂 takes 600 mg of ibuprofen daily for a rash."]
    )
    assert actual_entities == [[], [Entity("600", 15, 18, "Quantity"), Entity("ibuprofen", 25, 34, "MedicationName")]]
    for request_body in mock_server.request_bodies:
        task_parameters = request_body.get("tasks", [request_body])[0]["parameters"]
        assert task_parameters["loggingOptOut"] is True
        assert task_parameters["stringIndexType"] == "UnicodeCodePoint"


def test_extract_entities_splits_input_within_size_limits(mock_server):
    input_texts = ["Take 600 mg of ibuprofen now " * 5000, "x" * 6000, *["600"] * 30]
    for input_text, entities in zip(input_texts, load_recogniser("azure").extract_entities(input_texts), strict=True):
        expected_spans = [match.span() for match in re.finditer("600|ibuprofen", input_text)]
        assert [(entity.start, entity.end) for entity in entities] == expected_spans


def test_extract_entities_raises_for_rejected_document(mock_server):
    with pytest.raises(UserError, match="text 2: Invalid document"):
        load_recogniser("azure").extract_entities(["fine", "unreadable"])


@pytest.mark.parametrize("api_key", ["wrong-secret", "wrong\nsecret"])
def test_invalid_api_key_error_omits_api_key(mock_server, monkeypatch, api_key):
    monkeypatch.setenv("AZURE_LANGUAGE_KEY", api_key)
    with pytest.raises(UserError, match=r"Access denied|AZURE_LANGUAGE_KEY") as exception_info:
        load_recogniser("azure").extract_entities(["text"])
    assert "secret" not in str(exception_info.value)


def test_load_recogniser_validates_environment_before_any_request(mock_server, monkeypatch):
    monkeypatch.setenv("AZURE_LANGUAGE_ENDPOINT", mock_server.url.removeprefix("http://"))
    with pytest.raises(UserError, match="https://"):
        load_recogniser("azure")
    monkeypatch.delenv("AZURE_LANGUAGE_KEY")
    with pytest.raises(UserError, match="AZURE_LANGUAGE_KEY"):
        load_recogniser("azure")
    assert mock_server.request_bodies == []
