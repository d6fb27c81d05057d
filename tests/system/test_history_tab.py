from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.support import MODEL_PATH, make_test_image, start_server, write_video
from tests.system.browser_support import click_button, open_page

pytestmark = pytest.mark.system

MARKUP_VIEW_NAME = "<img src=x>"


@pytest.fixture
def options():
    write_video(Path("a.avi"), [make_test_image("red")] * 5)
    Path("c.toml").write_text(f"camera = 'a.avi'\nhold = 0\n[views.'{MARKUP_VIEW_NAME}']\n")
    return ["--config", "c.toml", "--model", MODEL_PATH, "--history-directory", "history"]


def test_snapshot_is_filed_from_the_history(browser, options):
    with (
        start_server(*options, "--collect", "data") as (url, _),
        open_page(browser, f"{url}/#history") as page,
    ):
        expect(page.locator(".timeline h3")).to_have_text(MARKUP_VIEW_NAME)
        expect(page.locator(".legend")).to_contain_text("(100.0%)")
        expect(page.locator(".timeline")).to_contain_text("0.0% unknown")
        click_button(page, "Snapshot: red")
        expect(page.locator("#viewer-image")).to_have_js_property("naturalWidth", 48)
        page.locator("#viewer-classes").get_by_text("green").click()
        expect(page.locator("#viewer-message")).to_contain_text("red → green · training split")
        assert len(list(Path("data/green").glob("*.jpg"))) == 1
        click_button(page, "Close")
        click_button(page, "Undo")
        expect(page.locator("#redo")).to_contain_text("green")
        assert not list(Path("data/green").glob("*.jpg"))


def test_periods_and_pages_select_events(browser, options):
    with start_server(*options) as (url, _), open_page(browser, url) as page:
        for index in range(50):
            assert page.request.post(f"{url}/trigger?request_id={index}").ok
        expect(page.get_by_role("link", name="Data")).to_be_hidden()
        page.get_by_role("link", name="History").click()
        expect(page.locator("#events .tile")).to_have_count(48)
        click_button(page, "Older")
        expect(page.locator("#events .tile")).to_have_count(4)
        with page.expect_download() as download:
            page.get_by_role("link", name="Export CSV").click()
        assert len(download.value.path().read_text().splitlines()) == 53
        page.locator(".timeline canvas").click(position={"x": 100, "y": 10})
        expect(page.locator("#no-events")).to_be_visible()
        click_button(page, "Show all")
        expect(page.locator("#events .tile")).to_have_count(48)
        click_button(page, "Earlier")
        expect(page.locator(".timeline")).to_have_count(0)
        click_button(page, "Later")
        expect(page.locator(".timeline")).to_have_count(1)
