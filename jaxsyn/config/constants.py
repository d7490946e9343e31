"""The defaults, choices and limits that the config schema shares with higher layers."""

DEFAULT_SYSTEM_MESSAGE = (
    "You are a helpful, honest, and conservative AI system designed to answer queries using only the provided context."
)
BRIEF_SYSTEM_MESSAGE = "Be brief. Use only the document. If the answer is not in the document, say so."
DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"

# The first choice of each tuple is the default.
DTYPES = ("auto", "bfloat16", "float32")
QUANTIZATIONS = ("none", "fp8", "int8", "int4")
CHAT_FORMATS = ("auto", "vicuna", "orca2", "chatml", "llama2", "syntra", "plain")

# The linear layers of a decoder block that LoRA can target.
ATTENTION_PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj")
MLP_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
PROJECTIONS = ATTENTION_PROJECTIONS + MLP_PROJECTIONS

# The upper bound of the weight of context-aware decoding.
MAX_CONTEXT_WEIGHT = 10
