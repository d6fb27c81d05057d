"""Formats a prediction as one line of text or CSV."""

import csv
import io
import time
from collections.abc import Iterable, Sequence

from clf_runtime.console import escape_control_characters
from clf_runtime.prediction import Prediction

# Without a byte order mark, Excel decodes UTF-8 with the local code page.
BYTE_ORDER_MARK = "\ufeff"


def format_text_line(prediction: Prediction, is_live: bool = False) -> str:
    origin = prediction.source
    if prediction.view:
        origin = prediction.view if is_live else f"{origin} {prediction.view}"
    if prediction.frame is not None:
        origin += f" #{prediction.frame}"
    text = ", ".join(f"{label} {confidence:.1%}" for label, confidence in prediction.top)
    if prediction.label is None:
        text = prediction.event or f"error: {prediction.error}"
    elif prediction.unknown:
        novelty = "" if prediction.novelty is None else f", novelty {prediction.novelty:.2f}"
        text = f"unknown ({prediction.reason}{novelty}; {text})"
    elif prediction.labels is not None:
        text = f"{prediction.state} ({text})"
    return escape_control_characters(f"{origin}: {text}")


def format_state_line(prediction: Prediction) -> str:
    state = prediction.state or f"error: {prediction.error}"
    return escape_control_characters(f"{prediction.view}: {state}" if prediction.view else state)


def format_local_time(timestamp: float | None) -> str:
    """A `timestamp` of None is the current time."""
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(timestamp))


def format_timestamp(prediction: Prediction, is_live: bool) -> str:
    """Return the local time of a live prediction, or its input file and position in a video."""
    if is_live:
        return format_local_time(prediction.time)
    source = escape_control_characters(prediction.source)
    if prediction.time is None:
        return source
    minutes, tenths = divmod(round(10 * prediction.time), 600)
    return f"{source} {minutes}:{tenths / 10:04.1f}"


def list_csv_columns(top_k: int) -> list[str]:
    """The names and their order are public."""
    columns = ["source", "label", "confidence", "unknown", "frame", "time", "error", "event"]
    for rank in range(2, top_k + 1):
        columns += [f"label_{rank}", f"confidence_{rank}"]
    return [*columns, "novelty", "reason"]


def format_csv_line(prediction: Prediction, columns: Sequence[str]) -> str:
    record = prediction.to_record()
    record["labels"] = "|".join(prediction.labels or ())
    for rank, score in enumerate(record.get("top", []), 1):
        suffix = "" if rank == 1 else f"_{rank}"
        record |= {f"label{suffix}": score["label"], f"confidence{suffix}": score["confidence"]}
    return format_csv_row(map(record.get, columns))


def format_csv_row(cells: Iterable[object]) -> str:
    line = io.StringIO()
    csv.writer(line, lineterminator="").writerow(map(_escape_csv_formula, cells))
    return line.getvalue()


def _escape_csv_formula(cell: object) -> object:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula."""
    if not isinstance(cell, str):
        return cell
    text = escape_control_characters(cell)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
