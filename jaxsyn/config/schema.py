"""The keys of a training configuration, with their types, defaults and constraints. See docs/config.md."""

import dataclasses
import difflib
from collections.abc import Mapping
from typing import Any, Literal

from jaxsyn.config import constants, fields
from jaxsyn.config.fields import (
    define_bounded_field,
    define_choice_field,
    define_constrained_field,
    define_fraction_field,
    define_positive_field,
)
from jaxsyn.errors import UserError

Algorithm = Literal["train", "dpo", "grpo"]
Settings = dict[str, Any]  # config values by dotted key, such as "train.steps"


@dataclasses.dataclass(frozen=True)
class ModelConfig:
    """The base model, its numeric precision and its chat format."""

    name: str = define_constrained_field(constants.DEFAULT_MODEL, bool, "a Hugging Face ID or a directory")
    dtype: str = define_choice_field(*constants.DTYPES)
    format: str = define_choice_field(*constants.CHAT_FORMATS)
    quantization: str = define_choice_field(*constants.QUANTIZATIONS)


@dataclasses.dataclass(frozen=True)
class TrainConfig:
    """The fine-tuning method, the training duration, the batch size and the optimizer's hyperparameters."""

    method: str = define_choice_field("postfix", "lora", "full")
    steps: int | None = define_bounded_field(140, 1, 10**8)
    epochs: float | None = define_positive_field(None)
    batch_size: int = define_bounded_field(4, 1, 65_536)
    learning_rate: float = define_positive_field(3e-2)
    alpha: float = define_bounded_field(0.5, 0, 1)
    context_weight: float = define_bounded_field(0.0, 0, constants.MAX_CONTEXT_WEIGHT)
    max_length: int | None = define_bounded_field(None, 32, 2**20)
    truncate: bool = False
    checkpoint_every: int = define_bounded_field(50, 1)
    init: str = ""
    schedule: str = define_choice_field("linear", "cosine", "constant")
    warmup: float = define_fraction_field(0.03)
    clip: float = define_bounded_field(1.0, 0)
    weight_decay: float = define_bounded_field(0.0, 0)
    adam_beta1: float = define_fraction_field(0.9)
    adam_beta2: float = define_fraction_field(0.999)
    adam_epsilon: float = define_positive_field(1e-7)
    micro_batch_tokens: int | None = define_bounded_field(None, 32)


@dataclasses.dataclass(frozen=True)
class PostfixConfig:
    """The trainable embeddings that follow the system message."""

    length: int = define_bounded_field(10, 1, 512)
    init: str = define_constrained_field(" ", bool, "a non-empty string")


@dataclasses.dataclass(frozen=True)
class LoraConfig:
    """The hyperparameters of the low-rank adapters."""

    rank: int = define_bounded_field(32, 1, 4096)
    alpha: float = define_positive_field(16.0)
    dropout: float = define_fraction_field(0.1)
    targets: tuple[str, ...] = define_constrained_field(
        ("q_proj", "v_proj"),
        lambda projections: bool(projections) and set(projections) <= set(constants.PROJECTIONS),
        f"one or more of {','.join(constants.PROJECTIONS)}",
    )

    @property
    def scale(self) -> float:
        """The multiplier of the low-rank update."""
        return self.alpha / self.rank


@dataclasses.dataclass(frozen=True)
class DataConfig:
    """The sources of the training examples and of the reference prompts."""

    train: str = define_constrained_field("names", bool, "a task, file, directory or hub ID")
    columns: tuple[str, ...] = ()
    names: str = "faker"
    names_per_list: int = define_bounded_field(20, 1, 5000)
    reference: str = "builtin"
    reference_columns: tuple[str, ...] = ()
    reference_share: float = define_constrained_field(0.25, lambda fraction: 0 < fraction < 1, "above 0 and below 1")
    reference_tokens: int = define_bounded_field(32, 1, 32_768)


@dataclasses.dataclass(frozen=True)
class DpoConfig:
    """The hyperparameters of the preference loss."""

    beta: float = define_positive_field(0.1)
    loss: str = define_choice_field("sigmoid", "ipo")
    label_smoothing: float = define_fraction_field(0.0, 0.5)
    nll_weight: float = define_bounded_field(0.0, 0)


@dataclasses.dataclass(frozen=True)
class GrpoConfig:
    """The sampling, rewards and loss of online reinforcement learning. A `judge` of None selects the default judge."""

    samples: int = define_bounded_field(4, 2, 256)
    temperature: float = define_positive_field(0.7)
    rewards: tuple[str, ...] = define_constrained_field(("grounding",), bool, "grounding or Python files")
    judge: str | None = define_constrained_field(None, bool, "the name of a judge, or auto")
    changed_fact: float = define_bounded_field(0.8, 0, 1)
    no_evidence: float = define_fraction_field(0.0)
    beta: float = define_bounded_field(0.0, 0)
    loss: str = define_choice_field("dapo", "grpo", "dr_grpo")
    scale_rewards: bool = True
    keep_length: bool = False
    minutes: float | None = define_positive_field(None)


@dataclasses.dataclass(frozen=True)
class MeshConfig:
    """The size of each axis of the device mesh. An axis whose size is None is sized automatically."""

    data: int | None = define_bounded_field(None, 1)
    fsdp: int | None = define_bounded_field(None, 1)
    tensor: int | None = define_bounded_field(None, 1)


@dataclasses.dataclass(frozen=True)
class EvalConfig:
    """The held-out evaluation at the end of a training run. A `judge` of None selects the default judge."""

    examples: int = define_bounded_field(100, 0, 100_000)
    max_new_tokens: int = define_bounded_field(48, 1, 32_768)
    judge: str | None = define_constrained_field(None, bool, "the name of a judge, or auto")


@dataclasses.dataclass(frozen=True)
class Config:
    """The root configuration. `from_settings` validates values; the constructors do not."""

    algorithm: str | None = define_constrained_field(None, lambda name: name == "grpo", "grpo, or auto")
    seed: int = define_bounded_field(0, 0, 2**31 - 1)
    system_message: str = constants.DEFAULT_SYSTEM_MESSAGE
    model: ModelConfig = ModelConfig()
    train: TrainConfig = TrainConfig()
    postfix: PostfixConfig = PostfixConfig()
    lora: LoraConfig = LoraConfig()
    data: DataConfig = DataConfig()
    dpo: DpoConfig = DpoConfig()
    grpo: GrpoConfig = GrpoConfig()
    mesh: MeshConfig = MeshConfig()
    eval: EvalConfig = EvalConfig()

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> "Config":
        """Validates nested or dotted `settings` and returns a config in which missing keys have their defaults."""
        return _build_section(cls, validate_settings(settings))

    def replace_step_count(self, step_count: int | None) -> "Config":
        """Returns a copy whose `train.steps` is `step_count`."""
        return dataclasses.replace(self, train=dataclasses.replace(self.train, steps=step_count))

    def to_settings(self) -> Settings:
        """Returns all values by dotted key."""
        return flatten_settings(dataclasses.asdict(self))


def flatten_settings(nested_settings: Mapping[str, Any], key_prefix: str = "") -> Settings:
    """Converts nested mappings to one dictionary with dotted keys, each of which starts with `key_prefix`."""
    settings: Settings = {}
    for config_key, config_value in nested_settings.items():
        if isinstance(config_value, Mapping):
            settings |= flatten_settings(config_value, f"{key_prefix}{config_key}.")
        else:
            settings[key_prefix + config_key] = config_value
    return settings


def _collect_fields(section_type: Any, key_prefix: str = "") -> dict[str, dataclasses.Field]:
    fields_by_key: dict[str, dataclasses.Field] = {}
    for field in dataclasses.fields(section_type):
        config_key = key_prefix + field.name
        if dataclasses.is_dataclass(field.type):
            fields_by_key |= _collect_fields(field.type, f"{config_key}.")
        else:
            fields_by_key[config_key] = field
    return fields_by_key


_FIELDS_BY_KEY = _collect_fields(Config)
CONFIG_KEYS = tuple(_FIELDS_BY_KEY)


def validate_settings(settings: Mapping[str, Any]) -> Settings:
    """Returns nested or dotted `settings` by dotted key, with each value converted to the type of its key.

    Raises:
        UserError: If a key is unknown, or a value has the wrong type or violates its constraint.
    """
    return {
        config_key: fields.parse_value(config_key, _get_field(config_key), config_value)
        for config_key, config_value in flatten_settings(settings).items()
    }


def _get_field(config_key: str) -> dataclasses.Field:
    if config_key in _FIELDS_BY_KEY:
        return _FIELDS_BY_KEY[config_key]
    similar_keys = difflib.get_close_matches(config_key, CONFIG_KEYS, n=1)
    similar_keys += [known_key for known_key in CONFIG_KEYS if known_key.endswith(f".{config_key}")]
    suggestion = f"; did you mean {similar_keys[0]!r}?" if similar_keys else ""
    raise UserError(f"unknown config key {config_key!r}{suggestion}")


def _build_section(section_type: Any, settings: Settings, key_prefix: str = "") -> Any:
    field_values = {}
    for field in dataclasses.fields(section_type):
        config_key = key_prefix + field.name
        if dataclasses.is_dataclass(field.type):
            field_values[field.name] = _build_section(field.type, settings, f"{config_key}.")
        elif config_key in settings:
            field_values[field.name] = settings[config_key]
    return section_type(**field_values)
