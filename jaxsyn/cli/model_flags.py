"""The flags that select a model and its sampling parameters."""

from absl import flags

from jaxsyn.cli.command import Command
from jaxsyn.config.constants import CHAT_FORMATS, DEFAULT_MODEL, DTYPES, QUANTIZATIONS
from jaxsyn.inference.sampling_params import Sampling
from jaxsyn.system import System, describe

_LOCAL_FLAG_NAMES = ("model", "checkpoint", "dtype", "quantization", "format", "context_weight")


class ModelFlags:
    """The model and sampling flags of one command. The getters are valid after the command has parsed its flags."""

    def __init__(
        self, command: Command, *, is_repeatable: bool = False, default_sampling: Sampling | None = None
    ) -> None:
        """Adds the flags to `command`. If `is_repeatable`, --checkpoint may be specified several times."""
        default_sampling = default_sampling or Sampling()
        checkpoint_help = "Training workdir or PEFT LoRA directory"
        context_weight_help = "Weight of context-aware decoding, typically 0.5"
        if is_repeatable:
            checkpoint_help += "; repeatable"
            context_weight_help += ". Adds a +cad row for each system"
        self._command = command
        add_flag = command.add_flag
        self._model = add_flag(
            flags.DEFINE_string, "model", None, f"Hugging Face id or directory [the checkpoint's, else {DEFAULT_MODEL}]"
        )
        define_checkpoint_flag = flags.DEFINE_multi_string if is_repeatable else flags.DEFINE_string
        self._checkpoint = add_flag(define_checkpoint_flag, "checkpoint", None, checkpoint_help)
        self._dtype = add_flag(flags.DEFINE_string, "dtype", "auto", f"One of {', '.join(DTYPES)}")
        self._quantization = add_flag(
            flags.DEFINE_string, "quantization", "none", f"Format of the frozen weights: {', '.join(QUANTIZATIONS)}"
        )
        self._chat_format = add_flag(flags.DEFINE_string, "format", None, f"Chat format: {', '.join(CHAT_FORMATS)}")
        self._system_message = add_flag(
            flags.DEFINE_string, "system_message", None, "System message [the checkpoint's, else SynTra's]"
        )
        self._context_weight = add_flag(flags.DEFINE_float, "context_weight", 0.0, context_weight_help)
        self._temperature = add_flag(
            flags.DEFINE_float, "temperature", default_sampling.temperature, "Sampling temperature; 0 is greedy"
        )
        self._top_p = add_flag(
            flags.DEFINE_float, "top_p", default_sampling.top_p, "Cumulative probability of nucleus sampling"
        )
        self._max_new_tokens = add_flag(
            flags.DEFINE_integer, "max_new_tokens", default_sampling.max_new_tokens, "Maximum tokens per response"
        )
        self._seed = add_flag(flags.DEFINE_integer, "seed", default_sampling.seed, "Random seed")

    @property
    def has_model(self) -> bool:
        """Whether --model or --checkpoint was specified."""
        return bool(self._model.value or self._checkpoint.value)

    @property
    def system_message(self) -> str | None:
        return self._system_message.value

    def find_local_flags(self) -> list[str]:
        """Returns the specified flags that apply only to a local model."""
        return self._command.find_specified_flags(_LOCAL_FLAG_NAMES)

    def get_sampling(self) -> Sampling:
        """Returns the sampling parameters that the flags specify."""
        return Sampling(
            temperature=self._temperature.value,
            top_p=self._top_p.value,
            max_new_tokens=self._max_new_tokens.value,
            seed=self._seed.value,
        )

    def get_system(self) -> System:
        """Returns the system that the flags specify, if --checkpoint is not repeatable."""
        return self._describe_system(self._checkpoint.value).with_context_weight(self._context_weight.value)

    def get_systems(self) -> list[System]:
        """Returns the first checkpoint's base model, each checkpoint, and their --context_weight variants if set."""
        systems = [self._describe_system(checkpoint) for checkpoint in self._checkpoint.value or ()]
        systems.insert(0, systems[0].original() if systems else self._describe_system(None))
        if context_weight := self._context_weight.value:
            systems += [system.with_context_weight(context_weight) for system in systems]
        return systems

    def _describe_system(self, checkpoint: str | None) -> System:
        return describe(
            self._model.value,
            checkpoint,
            dtype=self._dtype.value,
            quantization=self._quantization.value,
            format=self._chat_format.value,
            system_message=self._system_message.value,
        )
