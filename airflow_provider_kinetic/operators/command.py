"""The operator that runs a program as a job."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from airflow_provider_kinetic.core.config.command import check_resumable, parse_outputs, parse_words
from airflow_provider_kinetic.core.config.data import Data
from airflow_provider_kinetic.core.config.options import TEMPLATED_OPTIONS
from airflow_provider_kinetic.exceptions import ConfigurationError
from airflow_provider_kinetic.execution.validation import airflow_errors, is_rendered_later
from airflow_provider_kinetic.operators.job import KineticOperator

if TYPE_CHECKING:
    from airflow.sdk import Context, XComArg
    from airflow.sdk.definitions.mappedoperator import OperatorPartial
    from jinja2 import Environment

    from airflow_provider_kinetic.core.payload.call.packing import Call


class KineticCommandOperator(KineticOperator):
    """Runs a program as a job, and returns the URI of the folder that it saves its files in.

    .. code-block:: python

        KineticCommandOperator(
            task_id="train",
            command=["python", "train.py", "--data", kinetic.Data("./corpus")],
            accelerator="gpu-l4",
        )

    The program starts in a copy of the DAG file's folder. An exit code other than 0 fails the try.

    :param command: The program and its arguments, which no shell reads. ``python`` is the job's
        Python. A ``Data`` becomes its local path, and ``Data(None)`` an empty word. Templated.
    :param outputs: The folder, relative to the working directory, that acts as
        ``kinetic.output_dir()``, and is made before the program starts. By default it is ``out``,
        which the program makes. Templated.
    :param resumable: Whether the program resumes from the files that it has saved. They are then
        committed from time to time, after a preemption's notice and after a failure.
    :param kwargs: The job options of ``KineticOperator``, and the arguments of any Airflow task.
    """

    template_fields: Sequence[str] = ("command", "outputs", "kinetic_conn_id", *TEMPLATED_OPTIONS)
    template_fields_renderers: ClassVar[dict[str, str]] = {"command": "py"}

    def __init__(
        self,
        *,
        command: Sequence[str | float | os.PathLike[str] | Data | XComArg] | XComArg,
        outputs: str | os.PathLike[str] | None = None,
        resumable: bool = False,
        **kwargs: Any,
    ) -> None:
        from airflow_provider_kinetic.runtime.user.command import run

        own: dict[str, Any] = {"python_callable": run, "op_args": (), "op_kwargs": {}}
        super().__init__(**kwargs | own)
        with airflow_errors(), self._showing_error_in_tab():
            _check({"command": command, "outputs": outputs, "resumable": resumable, **kwargs})
        self.command = command
        self.outputs = outputs
        self.resumable = resumable

    @classmethod
    def partial(cls, **kwargs: Any) -> OperatorPartial:
        """Check the command at parse time, as Airflow constructs a mapped task only to run it."""
        _check(kwargs)
        return super().partial(**kwargs)

    def render_template(
        self,
        content: Any,
        context: Context,
        jinja_env: Environment | None = None,
        seen_oids: set[int] | None = None,
    ) -> Any:
        """Render a templated field. The command's text stays text, whatever the DAG's settings."""
        render = super().render_template
        is_word_list = content is self.command and type(content) in (list, tuple)
        if not is_word_list or id(content) in (seen_oids or ()):
            return render(content, context, jinja_env, seen_oids)

        def render_word(word: Any) -> Any:
            if not isinstance(word, str):
                return render(word, context, jinja_env, seen_oids)
            if not is_rendered_later(word):
                return word
            # With render_template_as_native_obj, "1.10" would become 1.1, but "_1.10" is no value.
            return render(f"_{word}", context, jinja_env, seen_oids)[1:]

        return [render_word(word) for word in content]

    def _call(self, context: Context, **common: Any) -> Call:
        from airflow_provider_kinetic.core.payload.call.packing import CommandCall

        words = parse_words(self.command)
        outputs = None if self.outputs is None else parse_outputs(self.outputs)
        return CommandCall(words=words, outputs=outputs, is_resumable=self.resumable, **common)


def _check(arguments: Mapping[str, Any]) -> None:
    """Check the operator's own arguments, except templates and XCom references."""
    for name in ("python_callable", "op_args", "op_kwargs"):
        if name in arguments:
            raise ConfigurationError(f"A command takes no {name}; put its arguments in command.")
    if "command" in arguments and not is_rendered_later(command := arguments["command"]):
        if type(command) in (list, tuple):
            command = [_known_part(word) for word in command]
        parse_words(command)
    if (outputs := arguments.get("outputs")) is not None and not is_rendered_later(outputs):
        parse_outputs(outputs)
    if not isinstance(resumable := arguments.get("resumable", False), bool):
        raise ConfigurationError(f"resumable cannot be {resumable!r}; give True or False.")
    if resumable and isinstance(hosts := arguments.get("hosts"), int):
        check_resumable(hosts)


def _known_part(word: object) -> object:
    """Return a word, or any valid one in place of a reference that Airflow resolves later."""
    return "later" if is_rendered_later(word) and not isinstance(word, str) else word
