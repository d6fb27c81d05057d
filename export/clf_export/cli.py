"""`clf-export`: runs an export and prints the metrics of each file."""

from typing import Annotated, Any

import typer

from clf_export import export
from clf_export.options import Options
from clf_runtime.console import (
    escape_control_characters,
    format_command,
    print_notice,
    print_table,
    run_command,
)
from clf_runtime.flags import VersionFlag, add_option_flags
from clf_runtime.model_store import DEFAULT_CHECKPOINT_NAME
from clf_train.process_tuning import tune_for_torch


@add_option_flags(Options)
def run(
    checkpoint: Annotated[
        str, typer.Argument(help="A checkpoint, or timm:NAME.")
    ] = DEFAULT_CHECKPOINT_NAME,
    version: VersionFlag = False,
    **options: Any,
) -> None:
    """Export a checkpoint to ONNX, and verify its parity with torch."""
    tune_for_torch()
    exported = export(checkpoint, **options)
    rows = [
        [
            str(exported.path.with_name(metrics.file)),
            f"{metrics.bytes / 1e6:.1f} MB",
            f"{metrics.largest_difference:.1e}",
            f"{metrics.agreement:.1%}",
            "-" if metrics.accuracy is None else f"{metrics.accuracy:.1%}",
            f"{metrics.latency_ms:.2f} ms",
        ]
        for metrics in exported.files
    ]
    print_table(["file", "size", "difference", "agreement", "accuracy", "latency"], rows)
    if exported.int8_evidence:
        print(f"INT8 is accepted: {exported.int8_evidence}")
    for result in exported.targets:
        print(escape_control_characters(result.format_summary()))
    model_flag = "" if exported.is_default else f" --model {format_command([exported.best_path])}"
    print_notice(f"next: clf-run{model_flag} --camera 0")


def main() -> None:
    run_command(run)
