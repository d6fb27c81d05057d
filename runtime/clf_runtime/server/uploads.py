"""Streams a request's body to a file."""

from pathlib import Path

from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request


async def receive_body(request: Request, path: Path, max_bytes: int) -> None:
    size_error = HTTPException(413, f"the file exceeds the limit of {max_bytes >> 20} MB")
    if int(request.headers.get("content-length", 0)) > max_bytes:
        raise size_error
    try:
        with path.open("xb") as file:
            async for chunk in request.stream():
                await run_in_threadpool(file.write, chunk)
                if file.tell() > max_bytes:
                    raise size_error
    except ClientDisconnect as error:
        raise HTTPException(408, "the upload was interrupted") from error
