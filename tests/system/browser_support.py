"""Helpers that drive the web UI in Chromium."""

import json
import shutil
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import expect

from clf_runtime import Classifier
from tests.support import MODEL_PATH, make_test_image, write_video

PHONE_VIEWPORT = {"width": 360, "height": 640}

expect.set_options(timeout=15_000)


@contextmanager
def open_page(browser, url):
    """A phone's page, which must neither throw nor scroll sideways."""
    with browser.new_context(viewport=PHONE_VIEWPORT, has_touch=True) as context:
        page, page_errors = context.new_page(), []
        page.on("pageerror", lambda error: page_errors.append(error))
        page.goto(url)
        yield page
        assert page.evaluate("document.documentElement.scrollWidth") <= 360 and not page_errors


def click_button(page, name):
    page.get_by_role("button", name=name).first.click()


def double_click(locator):
    """Both clicks come from the page, so that a busy machine cannot delay the second."""
    locator.evaluate("""async (element) => {
        const { x, y } = element.getBoundingClientRect();
        element.click();
        await new Promise((resolve) => setTimeout(resolve, 150));
        document.elementFromPoint(x + 12, y + 12).click();
    }""")


def choose_option(page, name):
    page.locator("#choices").get_by_text(name).click()


def set_latency(page, milliseconds):
    session = page.context.new_cdp_session(page)
    session.send("Network.enable")
    conditions = {"offline": False, "downloadThroughput": -1, "uploadThroughput": -1}
    session.send("Network.emulateNetworkConditions", conditions | {"latency": milliseconds})


def drop_paths(page, *paths):
    """Drop files or directories as the operating system does."""
    session = page.context.new_cdp_session(page)
    files = [str(Path(path).absolute()) for path in paths]
    event = {"x": 180, "y": 20, "data": {"items": [], "files": files, "dragOperationsMask": 1}}
    for event_type in ("dragEnter", "dragOver", "drop"):
        session.send("Input.dispatchDragEvent", event | {"type": event_type})


def install_model(**metrics):
    """Copy the fixture model to the working directory, with `metrics` as its metrics file."""
    shutil.copy(MODEL_PATH, "model.onnx")
    metrics["checkpoint_sha256"] = Classifier(MODEL_PATH).spec.checkpoint_sha256
    Path("model.metrics.json").write_text(json.dumps(metrics))


def write_camera_video(color, name="camera.avi"):
    frames = [make_test_image(color, seed, (320, 240)) for seed in range(23)]
    return write_video(Path("next.avi"), frames).replace(name)


def count_images(directory):
    return len(list(Path(directory).rglob("*.[jp][pn]g")))
