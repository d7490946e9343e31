"""The flags that select the tasks of an evaluation and their data."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path

from absl import flags

from jaxsyn.cli.command import Command
from jaxsyn.data import document_sources
from jaxsyn.data.tasks import TASK_NAMES, custom, load_task
from jaxsyn.errors import UserError
from jaxsyn.evaluation.results import NAMES_TASK
from jaxsyn.evaluation.systems import EvaluatedSystem, LoggedSystem, get_local_systems
from jaxsyn.evaluation.task_replies import Examples
from jaxsyn.grounding.verdicts import Judge
from jaxsyn.pipelines import document_tasks
from jaxsyn.records import column_mapping
from jaxsyn.storage import versioned_json
from jaxsyn.system import describe

_PAPER_NAMES_PER_LIST = 100
_CUSTOM_TASK = "custom"
_USER_DATA_TASKS = (_CUSTOM_TASK, "summaries")


@dataclasses.dataclass(frozen=True)
class TaskSources:
    """The tasks to evaluate on, before their data is read.

    Attributes:
        sources_by_task: Each task's data source, or None for its default.
        columns_by_task: The column mapping of each task that --columns applies to.
        document_task_names: The tasks whose source contains documents rather than rows.
        limit: The maximum number of examples per task.
        group_by: The column that partitions the results of the custom task.
        names_per_list: The list length of the names task, or None for the default.
    """

    sources_by_task: Mapping[str, str | None]
    columns_by_task: Mapping[str, Mapping[str, str]]
    document_task_names: Sequence[str]
    limit: int | None
    group_by: str | None
    names_per_list: int | None

    @property
    def row_sources_by_task(self) -> dict[str, str | None]:
        return {
            task_name: data_source
            for task_name, data_source in self.sources_by_task.items()
            if task_name not in self.document_task_names
        }

    @property
    def has_only_custom_rows(self) -> bool:
        return list(self.sources_by_task) == [_CUSTOM_TASK] and not self.document_task_names

    def detect_response_columns(self) -> list[str]:
        """Returns the response columns of the logged replies, if the only task is the user's rows."""
        if not self.has_only_custom_rows:
            return []
        return custom.detect_response_columns(
            self.sources_by_task[_CUSTOM_TASK], columns=self.columns_by_task[_CUSTOM_TASK], limit=self.limit
        )

    def load_tasks(
        self, systems: Sequence[EvaluatedSystem], workdir: Path, *, seed: int, judge: Judge | None
    ) -> dict[str, Examples]:
        """Returns the examples of each task. Without `judge`, no weights are loaded, so documents get no questions."""
        local_systems = get_local_systems(systems)
        response_columns = [system.label for system in systems if isinstance(system, LoggedSystem)]
        if response_columns and not self.has_only_custom_rows:
            raise UserError("--response_columns requires a file of rows as the only task: --task=custom --data=FILE")
        if self.document_task_names and not local_systems:
            raise UserError(
                f"{self.sources_by_task[self.document_task_names[0]]} contains documents, whose chunks and questions "
                "require a local model; add --model, or specify a file of rows"
            )
        first_checkpoint = next((system.checkpoint for system in local_systems if system.checkpoint), None)
        # Without a local system, the length filter of qmsum uses the default model's tokenizer.
        get_tokenizer_system = functools.cache(lambda: local_systems[0] if local_systems else describe())
        tasks: dict[str, Examples] = {}
        for task_name, data_source in self.row_sources_by_task.items():
            columns = self.columns_by_task.get(task_name)
            if task_name == _CUSTOM_TASK:
                tasks[task_name] = custom.CustomTask(
                    data_source,
                    response_columns=response_columns,
                    group_by=self.group_by,
                    columns=columns,
                    limit=self.limit,
                )
            else:
                tasks[task_name] = load_task(
                    task_name,
                    data_source,
                    count_tokens=lambda text: get_tokenizer_system().chat.count_tokens(text),
                    seed=seed,
                    limit=self.limit,
                    columns=columns,
                    names_per_list=self.names_per_list or _read_names_per_list(first_checkpoint),
                )
        for task_name in self.document_task_names:  # after all rows are validated, because question generation is slow
            tasks[task_name] = document_tasks.load_document_task(
                str(self.sources_by_task[task_name]),
                local_systems,
                workdir,
                seed=seed,
                limit=self.limit,
                with_questions=task_name == _CUSTOM_TASK and judge is not None,
                judge=judge,
            )
        return {task_name: tasks[task_name] for task_name in self.sources_by_task}


class TaskFlags:
    """The task and data flags of `evaluate`."""

    def __init__(self, command: Command) -> None:
        add_flag = command.add_flag
        self._data = add_flag(
            flags.DEFINE_multi_string, "data", [], "A task's file, directory or Hub id: PATH or TASK=PATH."
        )
        self._task = add_flag(flags.DEFINE_list, "task", None, f"One or more of {', '.join(TASK_NAMES)}. [custom]")
        self._limit = add_flag(
            flags.DEFINE_integer, "limit", None, "Number of examples per task [all, or the paper's]", lower_bound=1
        )
        self._columns = add_flag(
            flags.DEFINE_list, "columns", [], "Maps fields to columns: context=Body,query=Question."
        )
        self._group_by = add_flag(
            flags.DEFINE_string, "group_by", None, "Column of your rows to break the results down by."
        )
        self._names_per_list = add_flag(
            flags.DEFINE_integer,
            "names_per_list",
            None,
            f"List length of the names task [the first checkpoint's, else {_PAPER_NAMES_PER_LIST}]",
            lower_bound=1,
        )

    def get_task_sources(self) -> TaskSources:
        """Returns the tasks that the parsed flags specify."""
        if not (self._task.value or self._data.value):
            raise UserError("--data or --task must be specified; see --help")
        sources_by_task = _assign_data_sources(self._task.value or [_CUSTOM_TASK], self._data.value)
        columns = column_mapping.parse_columns(self._columns.value)
        user_task_names = [task_name for task_name in sources_by_task if task_name in _USER_DATA_TASKS]
        columns_by_task = dict.fromkeys(user_task_names or sources_by_task, columns)
        document_task_names = [
            task_name
            for task_name in user_task_names
            if (data_source := sources_by_task[task_name])
            and document_sources.is_document_source(data_source, columns if len(user_task_names) == 1 else None)
        ]
        task_sources = TaskSources(
            sources_by_task=sources_by_task,
            columns_by_task=columns_by_task,
            document_task_names=document_task_names,
            limit=self._limit.value,
            group_by=self._group_by.value,
            names_per_list=self._names_per_list.value,
        )
        if task_sources.group_by and _CUSTOM_TASK not in task_sources.row_sources_by_task:
            raise UserError(f"--group_by={task_sources.group_by} requires a file of rows: --task=custom --data=FILE")
        return task_sources


def _assign_data_sources(task_names: Sequence[str], data_arguments: Sequence[str]) -> dict[str, str | None]:
    """Returns each task's data source. Paths without a "TASK=" prefix are assigned to the remaining tasks in order."""
    for task_name in task_names:
        if task_name not in TASK_NAMES:
            raise UserError(f"unknown task {task_name!r}: --task must be one or more of {', '.join(TASK_NAMES)}")
        if task_names.count(task_name) > 1:
            raise UserError(f"--task contains {task_name} twice")
    sources_by_task: dict[str, str] = {}
    positional_sources = []
    for data_argument in data_arguments:
        task_name, separator, data_source = data_argument.partition("=")
        if not (separator and task_name in TASK_NAMES):
            positional_sources.append(data_argument)
        elif task_name in sources_by_task:
            raise UserError(f"--data={data_argument}: {task_name} already has the data {sources_by_task[task_name]}")
        elif task_name not in task_names:
            raise UserError(f"--data={data_argument}: {task_name} is not in --task")
        else:
            sources_by_task[task_name] = data_source
    unassigned_tasks = [task_name for task_name in task_names if task_name not in sources_by_task]
    if len(positional_sources) < len(unassigned_tasks):  # the names task's data is optional
        unassigned_tasks = [task_name for task_name in unassigned_tasks if task_name != NAMES_TASK]
    if positional_sources and len(positional_sources) != len(unassigned_tasks):
        raise UserError(f"the task of --data={positional_sources[-1]} is ambiguous; use --data=TASK=PATH")
    sources_by_task |= dict(zip(unassigned_tasks, positional_sources, strict=False))
    return {task_name: sources_by_task.get(task_name) for task_name in task_names}


def _read_names_per_list(checkpoint: Path | None) -> int:
    """Returns `data.names_per_list` of `checkpoint`, or `_PAPER_NAMES_PER_LIST` if it is not a training workdir."""
    if checkpoint is None or not (config_path := checkpoint / "config.json").exists():
        return _PAPER_NAMES_PER_LIST
    return versioned_json.read_json_object(config_path).get("data", {}).get("names_per_list") or _PAPER_NAMES_PER_LIST
