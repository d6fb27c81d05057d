"""The Data tab and the viewer in Chromium."""

import time
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.support import (
    create_color_dataset,
    make_test_image,
    save_image,
    start_server,
    wait_until,
    write_video,
)
from tests.system.browser_support import (
    choose_option,
    click_button,
    count_images,
    double_click,
    drop_paths,
    install_model,
    open_page,
    set_latency,
)

pytestmark = pytest.mark.system


@pytest.fixture
def page(browser):
    """Four images of each color, and a model that has listed `red/0.png` to `red/63.png`."""
    create_color_dataset(Path("data"), 4)
    suspects = [{"file": f"data/red/{index}.png", "suggested": "blue"} for index in range(64)]
    install_model(start_time=time.time(), suspects=suspects)
    with start_server("--collect", "data") as (url, _), open_page(browser, f"{url}/#data") as page:
        expect(page.locator("#category-title")).to_have_text("blue")
        yield page


def add_red_images(directory, count):
    for index in range(count):
        save_image(Path(f"{directory}/{index}.png"), make_test_image("red", index))


def test_classes_and_files_are_editable(page):
    tiles = page.locator("#tiles .selectable")
    tiles.first.tap()
    tiles.nth(2).click(modifiers=["Shift"])
    click_button(page, "Move to")
    choose_option(page, "green")
    expect(tiles).to_have_count(1)
    click_button(page, "Merge")
    choose_option(page, "green")
    expect(tiles).to_have_count(8)
    click_button(page, "Rename")
    page.keyboard.type("cool\n")
    expect(page.locator("#category-title")).to_have_text("cool")
    double_click(page.get_by_role("button", name="Remove class"))
    expect(page.locator("#removed-class")).to_contain_text("cool")
    expect(page.locator("#remove-class")).to_be_hidden()
    assert count_images("data/red") == 4
    click_button(page, "Bin · 8")
    expect(tiles).to_have_count(8)
    click_button(page, "Select all")
    click_button(page, "Restore")
    wait_until(lambda: count_images("data/cool") == 8)

    for index in range(12):
        page.get_by_label("Name of a new class").fill(f"yet another class {index}")
        page.locator("#data-add-class-form button").click()
        expect(page.locator("#category-title")).to_have_text(f"yet another class {index}")
    for name in ("yet another class 11", "Bin"):
        expect(page.get_by_role("button", name=f"{name} · 0")).to_be_in_viewport(ratio=0.9)


def test_viewer_labels_by_keyboard_on_a_slow_link(page):
    add_red_images("data/_unlabelled/test", 1)
    write_video(Path("data/green/clip.avi"), [make_test_image("green")] * 20)
    click_button(page, "green · 4 + 1 clip")
    page.locator("#tiles .preview").get_by_text("clip").click()
    page.locator("#clip-frame").fill("3")
    expect(page.locator("#clip-position")).to_have_text("4 / 4")
    expect(page.locator("#viewer-prediction .label")).to_have_text("green")

    page.locator("#viewer-next").click()
    expect(page.locator("#viewer-title")).to_have_text("3.png")
    set_latency(page, 300)
    for key in ("1", "3", "ArrowRight", "Delete"):
        page.keyboard.press(key)
    wait_until(lambda: count_images("data/.bin") == 1)
    assert [count_images(f"data/{name}") for name in ("blue", "green", "red")] == [5, 1, 5]
    page.keyboard.press("Control+z"), page.keyboard.press("Control+z")
    expect(page.locator("#viewer-title")).to_have_text("2.png")
    expect(page.locator("#viewer-location")).to_have_text("green · training split")
    assert [count_images(f"data/{name}") for name in ("blue", "green", "red")] == [5, 3, 4]
    page.keyboard.press("Escape")

    click_button(page, "Unlabelled")
    page.locator("#tiles .preview").get_by_text("test").click()
    page.keyboard.press("3")
    expect(page.locator("#viewer-location")).to_have_text("red · test split")
    assert count_images("data/test/red") == 1


def test_viewer_continues_past_the_page(page):
    add_red_images("data/blue", 125)
    expect(page.locator("#range")).to_have_text("1 to 120 of 125")
    page.locator("#tiles .preview").nth(113).click()
    for index in range(11, -1, -1):
        expect(page.locator("#viewer-title")).to_have_text(f"{index}.png")
        page.keyboard.press("3")
    wait_until(lambda: count_images("data/red") == 16)


def test_rename_reaches_a_tab_that_has_not_seen_it(page):
    add_red_images("data/_unlabelled", 2)
    click_button(page, "Unlabelled")
    expect(page.locator(".suggestion")).to_have_text(["It is red"] * 2)
    page.route("**/collect?*", lambda route: route.abort())
    with open_page(page.context.browser, page.url) as other_page:
        click_button(other_page, "red · 4")
        click_button(other_page, "Rename")
        other_page.keyboard.type("crimson\n")
        expect(other_page.locator("#category-title")).to_have_text("crimson")
        click_button(page, "It is red")
        wait_until(lambda: count_images("data/crimson") == 5)
        page.unroute("**/collect?*")
        expect(page.locator(".suggestion")).to_have_text(["It is crimson"])

        click_button(page, "crimson · 5")
        click_button(page, "Merge")
        choose_option(page, "green")
        expect(other_page.locator("#category-title")).to_have_text("green")
        click_button(other_page, "To check · 4")
        expect(other_page.get_by_role("button", name="Keep as green")).to_have_count(4)
    assert {path.name for path in Path("data").glob("[a-z]*")} == {"blue", "green"}


def test_each_click_counts_but_a_double_click_is_one(page):
    add_red_images("data/_unlabelled", 8)
    click_button(page, "Unlabelled")
    suggestions = page.locator(".suggestion")
    expect(suggestions).to_have_count(8)
    suggestions.first.evaluate("(element) => element.scrollIntoView({ block: 'center' })")
    double_click(suggestions.first)
    expect(suggestions).to_have_count(7)
    suggestions.first.press("Enter")
    expect(suggestions).to_have_count(6)
    expect(suggestions.first).to_be_focused()
    set_latency(page, 1000)
    for selector, expected_count in ((".suggestion", 9), ("#undo", 6)):
        # The page's own timers keep the interval, however busy this process is.
        page.evaluate(
            """async (selector) => {
                const { right, bottom } = document.querySelector(selector).getBoundingClientRect();
                for (let count = 0; count < 3; count += 1) {
                    document.elementFromPoint(right - 12, bottom - 12).click();
                    await new Promise((resolve) => setTimeout(resolve, 400));
                }
            }""",
            selector,
        )
        wait_until(lambda count=expected_count: count_images("data/red") == count)


def test_review_counts_all_items_and_offers_any_class(page):
    add_red_images("data/red", 64)
    click_button(page, "To check · 64")
    expect(page.locator("#review-description")).to_contain_text("48 of 64")
    click_button(page, "Other class")
    choose_option(page, "green")
    click_button(page, "To check · 63")
    page.locator("#label-issues .preview").first.click()
    page.keyboard.press("3"), page.keyboard.press("Escape")
    expect(page.get_by_role("button", name="To check · 62")).to_be_visible()
    assert (count_images("data/green"), count_images("data/red")) == (5, 63)


def test_import_of_a_directory_names_every_skipped_file(page):
    add_red_images("photos/day1", 2)
    for index in range(17):
        Path(f"photos/junk{index}.jpg").write_text("junk")
    for summary in ("2 files into blue. 17 failed.", "0 files into blue. 17 failed. Skipped 2"):
        drop_paths(page, "photos")
        expect(page.locator("#import-summary")).to_contain_text(summary)
    expect(page.locator("#import-failures li")).to_contain_text(
        [f"junk{index}.jpg: Not an image" for index in range(17)] + ["Already in blue"] * 2
    )
    assert count_images("data/blue") == 6
    page.keyboard.press("Control+z")
    wait_until(lambda: count_images("data/blue") == 4)
