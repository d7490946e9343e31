"""Converts articles to preference pairs whose rejected summary embellishes an entity.

  jaxsyn corrupt --input=articles.jsonl --output=pairs.jsonl

Each row requires an article (article, document, text or context), and a summary unless --model or --checkpoint is set.
The editor is offline unless --llm_url and --llm_model are set. The same command resumes an interrupted run.
"""

import sys
from collections.abc import Sequence

from absl import flags

from jaxsyn.cli.command import Command
from jaxsyn.cli.llm_flags import add_llm_flags
from jaxsyn.cli.model_flags import ModelFlags
from jaxsyn.data.tasks.summaries import SPLITS
from jaxsyn.datagen.embellishment_pairs import PAIR_TYPES, corrupt
from jaxsyn.records.column_mapping import parse_columns

command = Command(__doc__)
_INPUT = command.add_flag(
    flags.DEFINE_string, "input", None, "A file, directory, hub ID or xlsum:LANGUAGE.", required=True
)
_OUTPUT = command.add_flag(flags.DEFINE_string, "output", None, "The output file for the pairs.", required=True)
_COLUMNS = command.add_flag(flags.DEFINE_list, "columns", [], "Input column names, as in article=Body,summary=Lead.")
_SPLIT = command.add_flag(
    flags.DEFINE_string,
    "split",
    None,
    f"One of {', '.join(SPLITS)}. The default is alignment for xlsum:LANGUAGE, and all for other inputs.",
)
_LIMIT = command.add_flag(flags.DEFINE_integer, "limit", None, "The maximum number of articles to read.")
_PAIR_TYPE = command.add_flag(
    flags.DEFINE_enum,
    "pairs",
    "auto",
    "The chosen summary is the reference for paper, and the unedited summary for minimal. auto selects paper if there "
    "are both reference and generated summaries.",
    enum_values=PAIR_TYPES,
)
_MIN_WORDS = command.add_flag(
    flags.DEFINE_integer,
    "min_words",
    None,
    "The minimum word count of a reference summary. The default is 20 for paper pairs, and 0 for minimal pairs.",
)
_ENTITIES = command.add_flag(
    flags.DEFINE_string, "entities", "builtin", "The entity recognizer: builtin, azure, or a spaCy pipeline."
)
_CONVERSATIONAL = command.add_flag(
    flags.DEFINE_bool, "conversational", False, "Write message lists, to which TRL applies the chat template."
)
_MAX_LENGTH = command.add_flag(
    flags.DEFINE_integer, "max_length", 512, "The maximum prompt length of the summarizer, in tokens."
)
_model_flags = ModelFlags(command)
_get_llm_settings = add_llm_flags(command)


def _run_command() -> None:
    report = corrupt(
        _INPUT.value,
        _OUTPUT.value,
        llm=_get_llm_settings(),
        sampling=_model_flags.get_sampling(),
        system=_model_flags.get_system() if _model_flags.has_model else None,
        max_length=_MAX_LENGTH.value,
        entities=_ENTITIES.value,
        pairs=_PAIR_TYPE.value,
        min_words=_MIN_WORDS.value,
        conversational=_CONVERSATIONAL.value,
        split=_SPLIT.value,
        columns=parse_columns(_COLUMNS.value),
        limit=_LIMIT.value,
    )
    print(f"{report}\nWrote {_OUTPUT.value}")


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the command with `arguments` (by default `sys.argv[1:]`) and returns its exit status."""
    return command.main(_run_command, arguments)


if __name__ == "__main__":
    sys.exit(main())
