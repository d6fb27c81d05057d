import re
import shutil
import signal
import time
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import expect

from clf_runtime import Classifier
from tests.support import (
    MODEL_PATH,
    V1_DIRECTORY,
    create_color_dataset,
    make_test_image,
    save_image,
    start_server,
    wait_until,
    write_video,
)
from tests.system.browser_support import (
    click_button,
    count_images,
    double_click,
    drop_paths,
    install_model,
    open_page,
    set_latency,
    write_camera_video,
)

pytestmark = pytest.mark.system

MARKUP_CLASS_NAME = "&lt;b&gt; 'red'"
TRAINING_TIMEOUT_MS = 240_000


def record_class(page, name, count):
    page.get_by_label("New class", exact=True).fill(name)
    page.keyboard.press("Enter")
    expect(page.locator("#record")).to_have_text(f"Hold to record {name}")
    hold_record_button(page, count)


def hold_record_button(page, count):
    chip = page.locator("#classes [aria-pressed=true]")
    page.locator("#record").hover()
    page.mouse.down()
    wait_until(lambda: int(chip.inner_text().split()[-1]) >= count, 60)
    page.mouse.up()
    page.wait_for_timeout(400)


def test_record_train_roll_back_workflow(browser, monkeypatch):
    monkeypatch.delenv("HF_HUB_OFFLINE"), monkeypatch.delenv("HF_HUB_CACHE")
    with (
        start_server("--camera", write_camera_video("red"), "--collect", "data") as (url, _),
        open_page(browser, url) as page,
    ):
        expect(page.locator("#model")).to_have_text("no model yet")
        for color, name in (("red", MARKUP_CLASS_NAME), ("blue", "blue")):
            write_camera_video(color)
            page.wait_for_timeout(2500)  # The video_path is read again each time it loops.
            record_class(page, name, 30)

        def start_training():
            page.locator("#tab-train").click()
            expect(page.locator("#start-training")).to_have_attribute("aria-disabled", "false")
            click_button(page, re.compile("^Train$"))
            expect(page.locator("#cancel")).to_be_visible()

        start_training()
        click_button(page, "Cancel")
        expect(page.locator("#stage-name")).to_have_text("Cancelled.")
        start_training()
        page.reload()
        expect(page.locator("#stage-name")).to_contain_text(
            "Trained in", timeout=TRAINING_TIMEOUT_MS
        )
        expect(page.locator("#accuracy")).to_contain_text("new recording is not measured")
        first_report = page.request.get(f"{url}/train/report").text()
        assert "<html" in first_report
        first_model = page.locator("#active-model").inner_text()

        page.get_by_role("link", name="Live").click()
        expect(page.locator("#views .label")).to_have_text("blue")
        expect(page.locator("#record")).to_have_text("Hold to record blue")
        for selector in ("#frame", "#record"):
            expect(page.locator(selector)).to_be_in_viewport(ratio=1)
        hold_record_button(page, 45)
        write_camera_video("red")
        expect(page.locator("#views .label")).to_have_text(MARKUP_CLASS_NAME)

        start_training()
        assert page.request.get(f"{url}/train/report").text() == first_report
        expect(page.locator("#comparison")).to_contain_text("replaced", timeout=TRAINING_TIMEOUT_MS)
        expect(page.locator("#active-model")).not_to_have_text(first_model)
        expect(page.locator(".version")).to_contain_text(["Active", "Activate"])
        for version in page.locator(".version").all():
            expect(version).to_contain_text(re.compile(r"Quick.* training, .*unknown"))
        page.get_by_role("button", name="Activate").dblclick()
        expect(page.locator(".version")).to_contain_text(["Activate", "Active"])
        expect(page.locator("#active-model")).to_have_text(first_model)
        expect(page.locator("#accuracy")).to_contain_text("new recording is not measured")
    assert Classifier().spec.checkpoint_sha256[:8] in first_model


def test_undo_history_is_per_client(browser):
    with (
        start_server("--camera", write_camera_video("red"), "--collect", "data") as (url, _),
        open_page(browser, url) as first_page,
        open_page(browser, url) as second_page,
    ):
        record_class(first_page, "a", 3)
        first_count = count_images("data/a")
        hold_record_button(first_page, first_count + 3)
        total_count = count_images("data/a")
        record_class(second_page, "b", 3)
        other_client_count = count_images("data/b")
        expect(first_page.locator("#undo")).to_have_text(
            f"Undo: record {total_count - first_count} images of a"
        )
        double_click(first_page.locator("#undo"))
        expect(first_page.locator("#undo")).to_have_text(f"Undo: record {first_count} images of a")
        assert (count_images("data/a"), count_images("data/b")) == (first_count, other_client_count)
        click_button(first_page, "Redo")
        wait_until(lambda: count_images("data/a") == total_count)
        Path("data/a").rename("data/renamed")
        expect(first_page.locator("#record")).to_be_disabled()


def test_stale_prediction_is_replaced_by_its_cause(browser):
    arguments = (
        "--model",
        MODEL_PATH,
        "--camera",
        write_camera_video("red"),
        "--novelty-limit",
        "inf",
    )
    with (
        start_server(*arguments, "--token", "first-token") as (url, server),
        open_page(browser, url) as page,
    ):

        def submit_token(token):
            page.get_by_label("Token").fill(token)
            page.keyboard.press("Enter")

        prediction = page.locator("#views .label")
        submit_token("first-token")
        expect(prediction).to_have_text("red")
        server.send_signal(signal.SIGSTOP)
        expect(prediction).to_have_text("The server is not answering")
        server.send_signal(signal.SIGCONT)
        Path("camera.avi").unlink()
        expect(prediction).to_have_text("The camera is lost")
        write_camera_video("blue")
        server.kill(), server.wait()
        with start_server(*arguments, "--token", "second-token", "--port", url.rpartition(":")[2]):
            expect(prediction).to_have_text("The token was refused")
            submit_token("second-token")
            expect(prediction).to_have_text("blue")


def test_preview_updates_in_seventh_tab(browser):
    with (
        start_server("--model", MODEL_PATH, "--camera", write_camera_video("red")) as (url, _),
        open_page(browser, url) as page,
    ):
        for _ in range(6):
            (tab := page.context.new_page()).goto(url)
        distinct_frames = set()
        wait_until(
            lambda: (
                distinct_frames.add(tab.evaluate("frame.toDataURL()")) or len(distinct_frames) > 3
            ),
            60,
        )


def test_uploads_are_classified_by_active_model(browser):
    shutil.copy(MODEL_PATH, "model.onnx")
    Path("junk.png").write_text("junk")
    image_paths = [
        save_image(Path(f"{color}.png"), make_test_image(color)) for color in ("red", "blue")
    ]
    with start_server() as (url, server), open_page(browser, url) as page:
        for files in ([*image_paths, "junk.png"], image_paths[:1]):
            page.locator("#file").set_input_files(files)
        expect(page.locator("#uploads .name")).to_have_text(
            ["red.png", "red.png", "blue.png", "junk.png"]
        )
        expect(page.locator("#uploads .label")).to_contain_text(
            ["red", "red", "blue", "Not an image"]
        )
        with page.expect_response(re.compile("predict")):
            shutil.copy(V1_DIRECTORY.with_name("v1-layers") / "model.onnx", "model.onnx")
        click_button(page, "View blue.png")
        expect(page.locator("#viewer-prediction .label")).to_have_text("blue")
        click_button(page, "Close")

        create_color_dataset(Path("photos"), 1)
        server.kill(), server.wait()
        with page.expect_event("requestfailed", lambda request: "predict" in request.url):
            drop_paths(page, "photos")
        with start_server("--port", url.rpartition(":")[2]):
            expect(page.locator("#uploads .label").nth(2)).to_have_text("red")
            expect(page.locator("#uploads .label").first).to_have_text("blue")
            expect(page.locator("#uploads .label").first).to_be_in_viewport()


def test_roi_editor_accepts_pointer_or_keyboard(browser):
    video_path = write_video(
        Path("a.avi"), [np.hstack([make_test_image("red"), make_test_image("blue")])] * 10
    )
    arguments = ("--model", MODEL_PATH, "--camera", video_path, "--novelty-limit", "inf")
    with start_server(*arguments) as (url, _), open_page(browser, url) as page:
        click_button(page, "New region")
        box = page.locator("#stage").bounding_box()
        page.mouse.move(box["x"] + 1, box["y"] + 1)
        page.mouse.down()
        page.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] + 20)
        page.mouse.up()
        page.get_by_label("Name of the view").fill("<left>")
        click_button(page, "Save")
        expect(page.locator("#command")).to_contain_text("edgeclf.toml")
        click_button(page, "New region")
        for key in ["ArrowRight"] * 25 + ["ArrowUp"] * 30 + ["Shift+ArrowDown"] * 60:
            page.keyboard.press(key)
        page.get_by_label("Name of the view").fill("right")
        page.keyboard.press("Enter")
        expect(page.locator("#regions b")).to_have_text(["<left>: red", "right: blue"])
    assert "[views.right]\nroi = [0.55, 0.0, 0.4, 1.0]" in Path("edgeclf.toml").read_text()


def test_live_states_show_settled_states_and_lost_cameras_without_scrolling(browser):
    write_camera_video("red", "a.avi"), write_camera_video("blue", "b.avi")
    views = [f"[views.v{index}]\ncamera = '{'ab'[index // 7]}.avi'\n" for index in range(8)]
    Path("c.toml").write_text("fps = 5\nhold = 4\nnovelty-limit = inf\n" + "".join(views))
    with (
        start_server("--config", "c.toml", "--model", MODEL_PATH) as (url, _),
        open_page(browser, url) as page,
    ):
        labels = page.locator("#views .label")
        expect(labels).to_have_text(["red"] * 7 + ["blue"])
        expect(page.locator("#state-changes")).to_contain_text(time.strftime("%b "))
        Path("b.avi").unlink(), write_camera_video("green", "a.avi")
        expect(page.locator("#views .state").first).to_have_text("v0redpending: green")
        expect(labels).to_have_text(["green"] * 7 + ["The camera is lost"])
        expect(page.locator("#camera-alert")).to_contain_text("b.avi (v7)")
        expect(page.locator("#connection-status")).to_have_class("status error")
        for element in (page.locator("#camera-alert"), *page.locator("#views .state").all()):
            expect(element).to_be_in_viewport(ratio=1)
        has_pixels = "frame.getContext('2d').getImageData(0, 0, 99, 99).data.some(Boolean)"
        assert page.evaluate(has_pixels)
        click_button(page, "v7")
        expect(page.locator("#frame-status")).to_have_text("The camera is lost")
        assert not page.evaluate(has_pixels)


def test_page_stays_live_on_a_slow_link(browser):
    install_model()
    with (
        start_server("--camera", write_camera_video("red"), "--novelty-limit", "inf") as (url, _),
        open_page(browser, url) as page,
    ):
        expect(page.locator("#views .label")).to_have_text("red")
        page.evaluate("""() => {
            window.statusTexts = new Set();
            setInterval(() => statusTexts.add(document.querySelector("#views .label").textContent));
        }""")
        set_latency(page, 1500)
        for _ in range(4):
            page.wait_for_event("response", lambda response: "/views?" in response.url)
        assert page.evaluate("[...statusTexts]") == ["red"]
        expect(page.locator("#frame-status")).to_be_hidden()


def test_plain_click_records_into_validation(browser):
    create_color_dataset(Path("data"), 2, class_names=("good", "bad"))
    with (
        start_server("--camera", write_camera_video("red"), "--collect", "data") as (url, _),
        open_page(browser, url) as page,
    ):
        click_button(page, "good · 2")
        page.get_by_label("Split to record into").select_option("Validation")
        expect(page.locator("#record")).to_be_enabled()
        page.locator("#record").dispatch_event("click")
        wait_until(lambda: count_images("data/val/good") >= 2)
        page.get_by_role("button", name="Stop recording good").dispatch_event("click")
        expect(page.locator("#record")).to_have_text("Hold to record good")

        page.get_by_role("link", name="Train").click()
        expect(page.locator("#training-summary")).to_contain_text("images of bad are held out")
        page.get_by_role("link", name="Data").click()
        page.locator("#categories").get_by_text("good").click()
        expect(page.locator(".recording-card")).to_contain_text("validation")
        click_button(page, "Use for training")
        expect(page.locator(".recording-card")).to_contain_text("Use for validation")
        assert not count_images("data/val") and count_images("data/good") >= 4

        for path in Path("data/bad").iterdir():
            path.unlink()
        page.get_by_role("link", name="Train").click()
        expect(page.locator("#training-summary")).to_contain_text("anomaly model")
        page.locator("#start-training").click()
        expect(page.locator("#question")).to_contain_text(re.compile("images: bad.*anomaly model"))
        page.locator("#dialog-cancel").click()
        assert page.request.get(f"{url}/train").json()["job"] is None
