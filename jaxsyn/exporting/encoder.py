"""Writes a fine-tuned encoder as a Hugging Face model directory."""

from pathlib import Path

import numpy as np

from jaxsyn.checkpointing.encoder_files import EncoderFiles
from jaxsyn.exporting import shards
from jaxsyn.inference.encoder import Encoder
from jaxsyn.storage import atomic_write


def write_encoder(encoder: Encoder, output_directory: Path) -> None:
    """Creates `output_directory` with the config, the tokenizer and the float32 parameters of `encoder`."""
    output_directory.mkdir()
    hf_config = EncoderFiles(encoder.name, encoder.model.config.head).hf_config
    hf_config = {key: value for key, value in hf_config.items() if key != "torch_dtype"} | {"dtype": "float32"}
    atomic_write.write_json(output_directory / "config.json", hf_config)
    encoder.tokenizer.save_pretrained(output_directory)
    named_tensors = (
        named_tensor
        for parameter_path, spec in encoder.model.config.get_parameter_specs().items()
        for named_tensor in zip(
            spec.get_hf_names(),
            np.reshape(np.asarray(encoder.params[parameter_path]), (-1, *spec.layer_shape)),
            strict=True,
        )
    )
    shards.write_shards(output_directory, named_tensors)
