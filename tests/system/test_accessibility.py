"""axe-core on every screen of the web UI."""

import shutil
import sys
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.support import V1_DIRECTORY, create_color_dataset, start_process
from tests.system.browser_support import click_button, install_model, open_page, write_camera_video
from tests.system.support import run_command

pytestmark = pytest.mark.system

AXE_PACKAGE = "axe-core@4.14.2"
RUN_WITHOUT_TORCH = (
    "import sys; sys.modules['torch'] = None; from clf_runtime.cli import main; main()"
)
LIST_VIOLATIONS = """async () => (await axe.run({ resultTypes: ["violations"] })).violations
    .filter(({ impact }) => ["serious", "critical"].includes(impact))
    .flatMap(({ id, nodes }) => nodes.map(({ target }) => `${id}: ${target}`))"""


def test_no_screen_has_a_serious_violation(browser):
    run_command("npm", "install", "--ignore-scripts", "--no-audit", "--prefix", ".", AXE_PACKAGE)
    create_color_dataset(Path("data"), 2), create_color_dataset(Path("data/_unlabelled"), 1)
    shutil.copy(write_camera_video("red"), "data/blue")
    shutil.copytree(V1_DIRECTORY.with_name("v2-single"), "previous/20260101-000000")
    install_model(
        suspects=[{"file": "data/red/0.png", "suggested": "blue"}],
        audit={"Duplicates": ["a and b"]},
        audit_files={"Duplicates": [["data/green/0.png", "data/blue/0.png"]]},
    )
    views = "[views.door]\ncamera = 'camera.avi'\n[views.gate]\ncamera = 'missing.avi'\n"
    Path("c.toml").write_text(f"collect = 'data'\nhistory-directory = 'h'\nfps = 2\n{views}")
    command = [sys.executable, "-c", RUN_WITHOUT_TORCH, "--config", "c.toml", "--port", "0"]
    with (
        start_process(command) as server,
        open_page(browser, server.stderr_reader.wait_for_match(r"serving on (\S+)")[1]) as page,
    ):
        page.evaluate(Path("node_modules/axe-core/axe.min.js").read_text())
        violations = set()

        def check_screen(selector):
            expect(page.locator(selector).first).to_be_visible()
            for color_scheme in ("light", "dark"):
                page.emulate_media(color_scheme=color_scheme)
                violations.update(page.evaluate(LIST_VIOLATIONS))

        page.locator("#file").set_input_files("data/red/0.png")
        click_button(page, "blue · 2")
        check_screen("#camera-alert")
        click_button(page, "Edit region")
        check_screen("#roi-editor")
        page.get_by_role("link", name="History").click()
        check_screen("#events .preview")
        page.get_by_role("link", name="Data").click()
        check_screen(".recording-card")
        page.locator("#tiles .preview").first.click()
        check_screen("#clip-controls")
        click_button(page, "Close")
        click_button(page, "Rename")
        check_screen("#dialog-input")
        page.keyboard.type("navy\n")
        click_button(page, "Unlabelled")
        check_screen(".suggestion")
        click_button(page, "To check")
        check_screen("#audit-issues .preview")
        page.get_by_role("link", name="Train").click()
        check_screen(".version button")
        expect(page.locator("#remote-commands")).to_be_visible()
        expect(page.locator("#start-training")).to_be_hidden()
        assert not violations
        page.evaluate("document.querySelector('#zip').textContent = ''")
        assert page.evaluate(LIST_VIOLATIONS) == ["link-name: #zip"]
