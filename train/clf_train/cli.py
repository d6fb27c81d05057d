"""The `clf-train` command."""

import errno
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import typer

from clf_runtime.console import (
    PROGRESS_ENV_VAR,
    escape_control_characters,
    print_notice,
    print_progress_line,
    run_command,
)
from clf_runtime.flags import VersionFlag, add_option_flags
from clf_train import train
from clf_train.options import Options, Progress
from clf_train.process_tuning import tune_for_torch

_DATA_HELP = (
    "Class directories of images or videos, an annotation file, a zip file, or torchvision:NAME."
)
_RESUME_HINT = "existing models are intact; repeat the command with --resume to continue"


@add_option_flags(Options)
def run(
    data: Annotated[str, typer.Argument(help=_DATA_HELP)] = "data",
    version: VersionFlag = False,
    **options: Any,
) -> None:
    """Train an image classifier."""
    tune_for_torch()
    is_primary = os.environ.get("RANK", "0") == "0"
    logging.getLogger("edgeclf").disabled = not is_primary
    try:
        with _show_progress(use_progress_bar=is_primary and sys.stderr.isatty()) as progress:
            result = train(data, Options(**options), progress=progress)
    except KeyboardInterrupt:
        print_notice(f"interrupted: {_RESUME_HINT}")
        raise typer.Exit(1) from None
    except OSError as error:
        if error.errno != errno.ENOSPC:
            raise
        print_notice(f"error: the disk is full; {_RESUME_HINT}")
        raise typer.Exit(1) from None
    if is_primary:
        print(*map(escape_control_characters, result.summary), sep="\n")


@contextmanager
def _show_progress(use_progress_bar: bool) -> Iterator[Progress | None]:
    if not use_progress_bar:
        yield print_progress_line if os.environ.get(PROGRESS_ENV_VAR) else None
        return
    from rich import console, progress

    stderr = console.Console(stderr=True)
    with progress.Progress(console=stderr, transient=True, refresh_per_second=4) as bar:
        task_id, current_stage = bar.add_task("Starting", total=None), ""

        def update_bar(stage: str, completed: int, total: int) -> None:
            nonlocal current_stage
            if stage != current_stage:
                current_stage = stage
                bar.reset(task_id, description=stage, total=total, completed=completed)
            bar.update(task_id, completed=completed, visible=completed < total)

        yield update_bar


def main() -> None:
    run_command(run)
