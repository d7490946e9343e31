"""SynTra on Llama 2 Chat 7B (B.8), with Orca's settings. The model is gated."""

from jaxsyn.config_files import read_config


def get_config():
    return read_config("orca") | {"model.name": "meta-llama/Llama-2-7b-chat-hf", "model.format": "auto"}
