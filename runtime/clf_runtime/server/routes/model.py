"""Routes that describe, replace and roll back a view's model."""

import shutil
from pathlib import Path
from typing import Any

from fastapi import APIRouter, Depends, HTTPException, Request
from starlette.concurrency import run_in_threadpool

from clf_runtime.errors import LockError, ModelError
from clf_runtime.file_io import reserve_temporary_path
from clf_runtime.live.model_reloader import ModelReloader
from clf_runtime.model_store import ModelStore, to_model_id
from clf_runtime.onnx_metadata import has_external_data, read_onnx_spec
from clf_runtime.server.state import ServerState
from clf_runtime.server.training_job import TrainingJobRunner
from clf_runtime.server.uploads import receive_body

MAX_MODEL_BYTES = 512 << 20

_UPLOAD_SCHEMA = {
    "requestBody": {
        "required": True,
        "content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}},
    }
}


def create_router(
    state: ServerState, job_runner: TrainingJobRunner, allows_updates: bool
) -> APIRouter:
    router, registry = APIRouter(), state.registry

    async def check_update_allowed() -> None:
        if not allows_updates:
            raise HTTPException(403, "model updates require a token; set --token or CLF_TOKEN")
        if job_runner.is_busy:
            raise HTTPException(409, "a model is being trained; cancel that first")

    @router.get("")
    async def get_model_info(view: str | None = None) -> dict[str, Any]:
        return _describe_model(registry.get_model(view))

    @router.put("", dependencies=[Depends(check_update_allowed)], openapi_extra=_UPLOAD_SCHEMA)
    async def put_model(request: Request, view: str | None = None) -> dict[str, Any]:
        """Verify and activate the ONNX file in the body. It is running when the reply is sent."""
        reloader = registry.get_model(view)
        with reserve_temporary_path(reloader.path.parent) as upload_path:
            await receive_body(request, upload_path, MAX_MODEL_BYTES)
            await run_in_threadpool(_activate_upload, reloader, upload_path)
        return _describe_model(reloader)

    @router.post("/rollback", dependencies=[Depends(check_update_allowed)])
    def roll_back_model(view: str | None = None) -> dict[str, Any]:
        """Activate the most recently replaced model. A second rollback undoes the first."""
        reloader = registry.get_model(view)
        store = ModelStore(reloader.path)
        if (version_name := store.find_previous_version()) is None:
            raise HTTPException(409, "there is no previous model")
        reloader.activate_files(store.get_version(version_name))
        reloader.reload_model()
        return _describe_model(reloader)

    return router


def _activate_upload(reloader: ModelReloader, upload_path: Path) -> None:
    store, model_path = ModelStore(reloader.path), upload_path
    try:
        spec = read_onnx_spec(upload_path)
        # Checked before any session is created, which would read the files that the model names.
        if has_external_data(upload_path.read_bytes()):
            raise ModelError("it references external data; export it as one file")
        with store.open_workspace() as workspace:
            model_path = reloader.select_onnx_path(workspace, spec.precision if spec else "fp32")
            upload_path.replace(model_path)
            if spec is None and store.labels_path.is_file():  # `--labels` may name this file.
                shutil.copyfile(store.labels_path, workspace.labels_path)
            reloader.activate_files(workspace)
    except ModelError as error:
        cause = str(error).replace(str(model_path), "the file")
        raise ModelError(f"the model was not changed: {cause}") from error
    except LockError as error:
        raise HTTPException(409, "another update of this model is in progress") from error
    reloader.reload_model()


def _describe_model(reloader: ModelReloader) -> dict[str, Any]:
    if (classifier := reloader.classifier) is None:
        raise HTTPException(404, "there is no model yet")
    model = classifier.model
    return {
        "file": model.path.name,
        "model_id": to_model_id(model.spec.checkpoint_sha256) or None,
        "provider": model.provider.name,
        **model.spec.to_record(),
    }
