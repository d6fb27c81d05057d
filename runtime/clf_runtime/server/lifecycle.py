"""Start-up and shutdown of the server, which runs on its own thread beside the live pipeline."""

import logging
import re
import secrets
import socket
import threading
import webbrowser

import uvicorn

from clf_runtime.config.options import ServerOptions
from clf_runtime.config.view_registry import ViewRegistry
from clf_runtime.errors import DeviceError, OptionError
from clf_runtime.history.recorder import HistoryRecorder
from clf_runtime.live.pipeline import LivePipeline
from clf_runtime.live.view import Sink
from clf_runtime.parallel import DeferredError
from clf_runtime.server.app import create_app
from clf_runtime.server.auth import AuthMiddleware, is_loopback
from clf_runtime.server.metrics_collector import MetricsCollector
from clf_runtime.server.state import ServerState
from clf_runtime.server.training_job import TrainingJobRunner
from clf_runtime.sinks.uncertain_frames import UncertainFrameSink

logger = logging.getLogger("edgeclf")

_SHUTDOWN_TIMEOUT_SECONDS = 1


class Server:
    """Binds its port on construction, and serves requests after `start`."""

    def __init__(
        self,
        registry: ViewRegistry,
        pipeline: LivePipeline,
        options: ServerOptions,
        history: HistoryRecorder | None = None,
    ) -> None:
        if options.token and not re.fullmatch(r"[\w.~-]{8,}", options.token, re.ASCII):
            # The value is a secret, so it is not quoted.
            raise OptionError(
                "token must be 8 or more letters, digits, dots, dashes or underscores"
            )
        generated_token = None if is_loopback(options.host) else secrets.token_urlsafe(18)
        self._options, self._token = options, options.token or generated_token
        self._pipeline, self._job_runner = pipeline, TrainingJobRunner()
        self._stop_event, self._failure = threading.Event(), DeferredError(BaseException)
        state = ServerState(registry, pipeline, history)
        self._socket = _create_listener(options.host, options.port)
        host_name = socket.gethostname().lower()
        allowed_hosts = frozenset([host_name, f"{host_name}.local", options.host.lower()])
        metrics = MetricsCollector(state)
        app = create_app(
            state, self._job_runner, self._stop_event, metrics, allows_updates=bool(options.token)
        )
        self._uvicorn = uvicorn.Server(
            uvicorn.Config(
                AuthMiddleware(app, self._token, allowed_hosts),
                log_level="error",
                access_log=False,
                lifespan="off",
                ws="none",
                proxy_headers=False,
                timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_SECONDS,
            )
        )
        self._thread = threading.Thread(target=self._serve_requests, daemon=True)
        self._uncertain_frames = UncertainFrameSink(state.get_unlabeled_directory, pipeline.stop)
        self.sinks: list[Sink] = [state.status_store, metrics]
        if any(view.collect_directory for view in registry.views):
            self.sinks.append(self._uncertain_frames)

    def start(self) -> None:
        self._thread.start()
        host = self._options.host
        host = socket.gethostname().lower() if host in ("0.0.0.0", "::") else host
        url = f"http://{f'[{host}]' if ':' in host else host}:{self._socket.getsockname()[1]}/"
        login_url = f"{url}?token={self._token}" if self._token else url
        # A token that the user chose stays out of the logs, and the web UI asks for it.
        logger.info("serving on %s", url if self._options.token else login_url)
        if self._options.show:
            threading.Thread(target=webbrowser.open, args=[login_url], daemon=True).start()

    def close(self) -> None:
        # uvicorn would log a traceback for each request that it cancels.
        logging.getLogger("uvicorn.error").disabled = True
        self._stop_event.set()
        self._uvicorn.should_exit = True
        self._job_runner.cancel_job()
        if self._thread.is_alive():
            self._thread.join(2 * _SHUTDOWN_TIMEOUT_SECONDS)
        self._socket.close()
        self._uncertain_frames.close()
        self._failure.raise_if_set()

    def _serve_requests(self) -> None:
        with self._failure:
            self._uvicorn.run([self._socket])
        self._pipeline.stop()


def _create_listener(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=256)
    except OSError as error:
        raise DeviceError(
            f"cannot listen on {host}:{port} ({error.strerror}); change --port or --host"
        ) from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
