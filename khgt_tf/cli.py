"""The commands' shared entry point: flag parsing, grouped help and error reporting."""

import atexit
import dataclasses
import gc
import io
import logging
import os
import signal
import sys
import textwrap
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from absl import flags

from khgt_tf.common.errors import ClusterError, TaskLostError, UserError
from khgt_tf.common.paths import require_local_path
from khgt_tf.common.tensorflow_log import hide_import_messages
from khgt_tf.config.options import Options, option
from khgt_tf.config.settings import Recipe, RunSettings

# EX_TEMPFAIL of sysexits.h. A scheduler retries this code, and not the 1 of an input error.
CLUSTER_FAILURE_EXIT_CODE = 75

_RESTART_COUNT_VARIABLE = "KHGT_RESTARTS"
_MAX_RESTARTS = 20
_GC_THRESHOLD = 100_000
_FLAG_DEFINERS: dict[type, Callable[..., object]] = {
    bool: flags.DEFINE_boolean,
    int: flags.DEFINE_integer,
    float: flags.DEFINE_float,
    tuple: flags.DEFINE_list,
}


def run_command(
    main: Callable[[dict[str, Any]], None],
    usage: str,
    options: Sequence[type[Options]],
    *,
    unlisted: Sequence[type[Options]] = (),
    if_interrupted: str = "",
) -> NoReturn:
    """Parses `sys.argv`, calls `main` and exits. User errors exit with code 1 and no traceback.

    Args:
        main: Receives the flags that were set, by name.
        usage: The introduction of `--help`.
        options: The settings classes whose fields are the flags.
        unlisted: Further settings classes, which `--help` omits.
        if_interrupted: Advice to print after SIGINT or SIGTERM.
    """
    silence_tensorflow()
    # Importing TensorFlow and tracing create millions of long-lived objects to traverse.
    gc.set_threshold(_GC_THRESHOLD)
    atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    handler = logging.StreamHandler()
    logger = logging.getLogger("khgt_tf")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    signal.signal(signal.SIGTERM, _raise_interrupt)
    try:
        if {"-h", "-help", "--help", "--helpshort", "--helpfull"} & set(sys.argv[1:]):
            print(format_help(usage, options))
        else:
            main(_parse_flags([*options, *unlisted], sys.argv))
        sys.stdout.flush()
    except flags.Error as error:
        sys.exit(f"Error: {str(error).rstrip('.')}. See --help.")
    except BrokenPipeError:
        os._exit(1)
    except TaskLostError as error:
        _restart_process(error)
    except ClusterError as error:
        _exit_with_cluster_failure(str(error))
    except (UserError, OSError) as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt as interrupt:
        print(f"\nInterrupted. {if_interrupted}", file=sys.stderr)
        sys.exit(128 + (interrupt.args[0] if interrupt.args else signal.SIGINT))
    sys.exit(0)


def run_training(
    fit: Callable[..., object], usage: str, recipes: Mapping[str, type[Recipe]]
) -> NoReturn:
    """Runs a model's train command. The first of `recipes` is the default."""

    @dataclasses.dataclass(frozen=True)
    class RecipeChoice(Options):
        recipe: str = option(
            next(iter(recipes)), "Model", "A model and its defaults.", choices=tuple(recipes)
        )

    run_command(
        lambda flag_values: print(fit(**flag_values, reuse=False)),
        usage,
        [RunSettings, RecipeChoice, *recipes.values()],
        if_interrupted="The same command resumes the run.",
    )


def require_model(model: str | Path | None) -> str | Path:
    """Returns the value of `--model`, or raises `UserError` if it is unset."""
    if not model:
        raise UserError("--model is needed: a run directory or an export. See --help.")
    return model


def silence_tensorflow() -> None:
    """Silences TensorFlow, if called before its import and unless `TF_CPP_MIN_LOG_LEVEL` is 0."""
    # The compiled step does not use oneDNN, which some processors would enable by default.
    uses_onednn = os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0") != "0"
    if os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3") == "0":
        return
    if uses_onednn:  # Its notice is printed at any log level.
        hide_import_messages()
    for name in ("tensorflow", "absl"):
        logging.getLogger(name).addFilter(_is_error)


def format_help(usage: str, options: Sequence[type[Options]]) -> str:
    """Formats `--help`: the `usage` text, then the flags of `options` by group."""
    entries_by_group: dict[str, list[str]] = {}
    recipe_count = sum(issubclass(options_class, Recipe) for options_class in options)
    indent = " " * 6
    for name, fields in _group_fields_by_flag(options).items():
        metadata = next(iter(fields.values())).metadata
        flag = f"--{name}" + (f"={'|'.join(metadata['choices'])}" if metadata["choices"] else "")
        if defaults := _format_defaults(fields, recipe_count):
            flag += f"  ({defaults})"
        text = textwrap.fill(metadata["help"], 96, initial_indent=indent, subsequent_indent=indent)
        entries_by_group.setdefault(metadata["group"], []).append(f"  {flag}\n{text}")
    sections = ["\n".join([f"{group}:", *entries]) for group, entries in entries_by_group.items()]
    return "\n\n".join([usage.strip(), *sections, "--flagfile=FILE reads flags, one to a line."])


def _is_error(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.ERROR


def _format_defaults(fields: Mapping[str, dataclasses.Field[Any]], recipe_count: int) -> str:
    """Formats a flag's default: once if all recipes share it, and otherwise for each recipe."""
    texts = {
        recipe: ",".join(field.default) if isinstance(field.default, tuple) else str(field.default)
        for recipe, field in fields.items()
        if field.default not in (None, (), "")
    }
    if len(set(texts.values())) == 1 and ("" in texts or len(texts) == recipe_count):
        return texts.popitem()[1]
    return ", ".join(f"{recipe}: {text}" for recipe, text in texts.items())


def _restart_process(error: TaskLostError) -> NoReturn:
    """Re-executes the command, because TensorFlow lets a process join a cluster only once."""
    failure_count = int(os.environ.get(_RESTART_COUNT_VARIABLE, 0)) + 1
    if failure_count > _MAX_RESTARTS:
        _exit_with_cluster_failure(f"{error} The cluster has failed {failure_count} times.")
    print(f"\n{error} Restarting, to resume once all tasks rejoin.", file=sys.stderr, flush=True)
    environment = os.environ | {_RESTART_COUNT_VARIABLE: str(failure_count)}
    os.execve(sys.executable, sys.orig_argv, environment)


def _exit_with_cluster_failure(message: str) -> NoReturn:
    print(f"Error: {message} The same command resumes the run.", file=sys.stderr)
    sys.exit(CLUSTER_FAILURE_EXIT_CODE)


def _raise_interrupt(signal_number: int, frame: object) -> NoReturn:
    raise KeyboardInterrupt(signal_number)


def _group_fields_by_flag(
    options: Sequence[type[Options]],
) -> Mapping[str, Mapping[str, dataclasses.Field[Any]]]:
    """Maps flag name, then recipe name, to the field. Other settings have the recipe name ""."""
    fields: dict[str, dict[str, dataclasses.Field[Any]]] = {}
    for options_class in options:
        for field in dataclasses.fields(options_class):
            fields.setdefault(field.name, {})[getattr(options_class, "name", "")] = field
    return fields


class _FlagValues(flags.FlagValues):  # type: ignore[misc]
    """Validates the path of every `--flagfile`, including those inside another flag file."""

    # absl has no public hook for nested flag files, so this overrides a private method.
    def _get_flag_file_lines(self, filename: str, parsed_file_stack: Any = None) -> Any:
        require_local_path(filename, "flagfile")
        return super()._get_flag_file_lines(filename, parsed_file_stack)


def _parse_flags(options: Sequence[type[Options]], argv: Sequence[str]) -> dict[str, Any]:
    values = _FlagValues()
    for name, fields in _group_fields_by_flag(options).items():
        metadata = next(iter(fields.values())).metadata
        define_flag = _FLAG_DEFINERS.get(metadata["kind"], flags.DEFINE_string)
        define_flag(name, None, metadata["help"], flag_values=values, module_name=__name__)
    if positional := values(argv)[1:]:
        raise flags.Error(f"{positional[0]!r} is not a flag; flags are written as --name=value")
    return {name: values[name].value for name in values if values[name].value not in (None, "")}
