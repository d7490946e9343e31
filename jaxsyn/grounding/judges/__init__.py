"""Hallucination judges and their selection by name."""

import functools
from typing import TYPE_CHECKING

from jaxsyn.errors import UserError
from jaxsyn.grounding.judges.builtin import BuiltinJudge
from jaxsyn.grounding.judges.deferred import DeferredJudge
from jaxsyn.grounding.verdicts import Judge
from jaxsyn.tokenization import tokenizer

if TYPE_CHECKING:
    from jaxsyn.clients.llm_settings import LlmSettings

DEFAULT_JUDGE = "detector"  # of every command and API function, which read it at call time
JUDGE_CHOICES = "builtin, detector[:DIRECTORY], nli[:MODEL], lettucedetect[:MODEL], llm or llm-yes-no"
LLM_JUDGES = ("llm", "llm-yes-no")


def load_judge(spec: str | None = None, llm: "LlmSettings | None" = None) -> Judge:
    """Returns the judge that `spec` names, with its model loaded.

    Args:
        spec: One of `JUDGE_CHOICES`. The default is `DEFAULT_JUDGE`.
        llm: The endpoint of the "llm" and "llm-yes-no" judges. No other judge sends text to a server.

    Raises:
        UserError: If `spec` is unknown, its model cannot be loaded, or it requires `llm` and `llm` is None.
    """
    return load_judge_model(open_judge(spec, llm))


def open_judge(spec: str | None = None, llm: "LlmSettings | None" = None) -> Judge:
    """Validates the arguments of `load_judge`, and returns a judge that downloads and loads its model on first use.

    Call it before a tokenizer is loaded: transformers detects only once whether PyTorch is available.
    """
    spec = DEFAULT_JUDGE if spec is None else spec
    judge_type, _, model_name = spec.partition(":")
    if spec == "builtin":
        return BuiltinJudge()
    if judge_type == "detector":
        from jaxsyn.grounding.judges.detector.judge import DetectorJudge, compute_detector_fingerprint

        if model_name:
            tokenizer.enable_pytorch_import()  # only the shipped detector's encoder is known to run in Flax
        return DeferredJudge(
            spec.removesuffix(":"), lambda: DetectorJudge(model_name), compute_detector_fingerprint(model_name)
        )
    if judge_type == "nli":
        from jaxsyn.grounding.judges.nli import DEFAULT_NLI_MODEL, NliJudge, compute_nli_fingerprint

        tokenizer.enable_pytorch_import()  # for a model without a Flax implementation
        model_name = model_name or DEFAULT_NLI_MODEL
        return DeferredJudge(f"nli:{model_name}", lambda: NliJudge(model_name), compute_nli_fingerprint(model_name))
    if judge_type == "lettucedetect":
        from jaxsyn.grounding.judges.lettucedetect import DEFAULT_LETTUCEDETECT_MODEL, LettuceDetectJudge

        model_name = model_name or DEFAULT_LETTUCEDETECT_MODEL
        return DeferredJudge(f"lettucedetect:{model_name}", lambda: LettuceDetectJudge(model_name))
    if spec not in LLM_JUDGES:
        raise UserError(f"unknown judge {spec!r}: set --judge to {JUDGE_CHOICES}")
    if llm is None:
        raise UserError(f"--judge={spec} requires an LLM endpoint: set --llm_url and --llm_model")
    from jaxsyn.clients.openai_client import LlmClient
    from jaxsyn.grounding.judges.llm import RubricJudge, YesNoJudge

    return RubricJudge(LlmClient(llm)) if spec == "llm" else YesNoJudge(LlmClient(llm))


def load_judge_model(judge: Judge) -> Judge:
    """Loads the model that `open_judge` deferred, if any, and returns the loaded judge.

    Callers run it between the validation of their input and slow work, so that a failed download is reported early.
    """
    return judge.load_model() if isinstance(judge, DeferredJudge) else judge


def get_default_judge() -> Judge:
    """Returns the process's shared instance of `DEFAULT_JUDGE`, whose model is loaded once, on first use."""
    return _open_shared_judge(DEFAULT_JUDGE)


@functools.cache
def _open_shared_judge(spec: str) -> Judge:
    return open_judge(spec)
