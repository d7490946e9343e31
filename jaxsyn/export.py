"""Exports a checkpoint as a directory that transformers, llama.cpp or vLLM can serve.

  jaxsyn export --checkpoint=checkpoints/syntra --format=hf --output=my-model

hf is a complete model: a postfix becomes added tokens and a chat template, and LoRA is merged. peft is a LoRA adapter.
"""

import sys
from collections.abc import Sequence

from absl import flags

from jaxsyn.cli.command import Command
from jaxsyn.exporting import exporter

command = Command(__doc__)
_CHECKPOINT = command.add_flag(
    flags.DEFINE_string, "checkpoint", None, "Training workdir or PEFT LoRA directory.", required=True
)
_OUTPUT = command.add_flag(flags.DEFINE_string, "output", None, "A new or empty directory.", required=True)
_FORMAT = command.add_flag(flags.DEFINE_string, "format", "hf", f"One of {', '.join(exporter.EXPORT_FORMATS)}.")
_DTYPE = command.add_flag(
    flags.DEFINE_string, "dtype", "auto", f"One of {', '.join(exporter.EXPORT_DTYPES)}; auto is lossless."
)
_RESULTS = command.add_flag(flags.DEFINE_string, "results", None, "Workdir of jaxsyn evaluate, for the model card.")
_MODEL = command.add_flag(flags.DEFINE_string, "model", None, "Current location of the base model [the checkpoint's]")
_CHAT_FORMAT = command.add_flag(flags.DEFINE_string, "chat_format", None, "Chat format [the checkpoint's]")
_SYSTEM_MESSAGE = command.add_flag(
    flags.DEFINE_string, "system_message", None, "Default system message [the checkpoint's]"
)


def _run_export() -> None:
    output_directory = exporter.export(
        _CHECKPOINT.value,
        _OUTPUT.value,
        format=_FORMAT.value,
        dtype=_DTYPE.value,
        results=_RESULTS.value,
        model=_MODEL.value,
        chat_format=_CHAT_FORMAT.value,
        system_message=_SYSTEM_MESSAGE.value,
    )
    size_megabytes = sum(file_path.stat().st_size for file_path in output_directory.iterdir()) / 1e6
    print(f"Exported {size_megabytes:,.0f} MB to {_OUTPUT.value}. Its README.md has the commands that serve it.")


def main(arguments: Sequence[str] | None = None) -> int:
    return command.main(_run_export, arguments)


if __name__ == "__main__":
    sys.exit(main())
