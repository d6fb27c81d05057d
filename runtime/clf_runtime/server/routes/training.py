"""Routes of the Train tab: training jobs, the active model's metrics, and the model list."""

import getpass
import shlex
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter, HTTPException, Query, Request, Response

from clf_runtime.console import format_command
from clf_runtime.live.view import get_host_name
from clf_runtime.model_store import MODELS_DIRECTORY, ModelStore
from clf_runtime.server.auth import is_loopback
from clf_runtime.server.model_versions import list_model_versions
from clf_runtime.server.state import ServerState
from clf_runtime.server.training_job import (
    TrainingJobRunner,
    TrainingMode,
    build_commands,
    can_train,
)

_SUMMARY_KEYS = ("headline", "comparison", "next_steps")
# The report is a file on disk, so it is sandboxed: no scripts, and not this site's origin.
_REPORT_HEADERS = {
    "Content-Security-Policy": "sandbox; default-src 'none'; img-src data:; "
    "style-src 'unsafe-inline'",
    "Cache-Control": "no-store",
}


def create_router(state: ServerState, job_runner: TrainingJobRunner) -> APIRouter:
    router = APIRouter()

    @router.get("")
    def get_training_status(request: Request, view: str | None = None) -> dict[str, Any]:
        """The current job, the active model's metrics, and the equivalent shell commands."""
        dataset_path, model = state.get_editor(view).root, state.registry.get_model(view)
        metrics, job, model_path = state.read_active_metrics(view), job_runner.job, model.path
        commands = build_commands(dataset_path, model_path.absolute(), "thorough")
        return {
            "can_train": can_train(),
            "is_busy": job_runner.is_busy,
            "job": job.to_record() if job and job.model is model else None,
            "metrics": {key: metrics.get(key) for key in _SUMMARY_KEYS} if metrics else None,
            "commands": list(map(format_command, commands)),
            "remote_commands": _build_remote_commands(model_path, request.url.hostname or ""),
        }

    @router.get("/versions")
    def list_versions(view: str | None = None) -> dict[str, Any]:
        """Every model in the model store, newest first."""
        state.get_editor(view)  # Raises unless the server was started with --collect.
        return {"versions": list_model_versions(state.registry.get_model(view))}

    @router.post("", status_code=204)
    def start_training(
        mode: Annotated[TrainingMode, Query(alias="effort")], view: str | None = None
    ) -> None:
        job_runner.start_job(state.get_editor(view).root, state.registry.get_model(view), mode)

    @router.delete("", status_code=204)
    def cancel_training() -> None:
        job_runner.cancel_job()

    @router.post("/back", status_code=204)
    def activate_version(to: str, view: str | None = None) -> None:
        """Activate the version named `to`. Repeating the request changes nothing."""
        state.get_editor(view)  # Raises unless the server was started with --collect.
        model = state.registry.get_model(view)
        if job_runner.is_busy:
            raise HTTPException(409, "a model is being trained; cancel that first")
        store = ModelStore(model.path)
        model.activate_files(store.get_version(to) if to else store)
        model.reload_model()

    @router.get("/report", response_class=Response)
    def get_report(view: str | None = None, version: str | None = None) -> Response:
        """The report of `version`, or else of the active model."""
        state.get_editor(view)  # Raises unless the server was started with --collect.
        model = state.registry.get_model(view)
        if version is None:
            store = model.find_training_files()
        else:
            store = (
                ModelStore(model.path).get_version(version) if version else ModelStore(model.path)
            )
        if store is None:
            raise HTTPException(404, "there is no report of the active model")
        return Response(store.report_path.read_bytes(), 200, _REPORT_HEADERS, "text/html")

    return router


def _build_remote_commands(model_path: Path, host: str) -> list[str]:
    """Train on the dataset zip, and copy the model's files to where this server watches them."""
    directory, login = model_path.absolute().parent, get_host_name() if is_loopback(host) else host
    with suppress(OSError, KeyError):  # A service may run as a user with no name.
        login = f"{getpass.getuser()}@{login}"
    output_path = MODELS_DIRECTORY / model_path.name
    file_pattern = shlex.quote(ModelStore(output_path).path_prefix) + "*"
    return [
        *map(shlex.join, build_commands(Path("pictures.zip"), output_path, "thorough")),
        shlex.join(["ssh", login, shlex.join(["mkdir", "-p", str(directory)])]),
        f"scp {file_pattern} {shlex.quote(f'{login}:{directory}/')}",
    ]
