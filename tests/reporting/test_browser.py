import shutil

import pytest

import posttrain

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM, reason="chromium is not installed")]

SCRIPT = "</script><script>document.title = 'ran'</script><img src=x onerror=\"document.title = 'ran'\">"
NAME = "<b>bold $x_$ " + "long" * 20


@pytest.fixture
def page(write_run, write_scores, tmp_path):
    from playwright.sync_api import sync_playwright

    loop = {"error_spans": [{"kind": "repeated", "start": 2, "end": 4}], "error_characters": [[5, 11]]}
    samples = [
        {"step": 1 + at // 10, "response": f"plain {at}", "reward": at / 100, "correct": False}
        for at in range(60)
    ]
    samples += [
        {"step": 6, "prompt": SCRIPT, "response": SCRIPT, "correct": True},
        {"step": 6, "response": "😀 on on on " + "x" * 300} | loop,
    ]
    lines = [{"step": at, "reward": at / 10, "seconds": 2, "rollout_seconds": 1} for at in range(1, 7)]
    runs = write_run(NAME, lines, samples), write_run("other", lines, [{"response": "Plain too"}], lr=1)
    posttrain.report(*runs, write_scores("scores", [1, 2, 3]), out=tmp_path / "r.html")
    with sync_playwright() as playwright:
        flags = ["--disable-background-networking", "--disable-component-update"]
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=flags)
        page, requests, complaints = browser.new_page(offline=True), [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", complaints.append)
        page.on("pageerror", complaints.append)
        page.goto((tmp_path / "r.html").as_uri())
        yield page
        browser.close()
    assert requests == [(tmp_path / "r.html").as_uri()] and not complaints


def test_samples_are_searched_and_marked_and_stay_text(page):
    def responses():
        return page.locator(".response").all_text_contents()

    assert page.inner_text("#matches") == "Showing 8 of 63"
    page.click("#more")
    assert len(responses()) == 48

    page.fill("#search", "<SCRIPT>")
    assert responses() == page.locator(".prompt").all_text_contents() == [SCRIPT]
    assert page.title() == page.inner_text("h1") and page.locator("img").count() == 0
    assert page.locator(".legend li").first.text_content() == NAME

    page.fill("#search", "plain")
    page.select_option("#order", "highest")
    assert responses()[:2] == ["plain 59", "plain 58"]
    page.select_option("#run", "other")
    assert responses() == ["Plain too"]
    page.select_option("#kind", "errors")
    assert page.inner_text("#matches") == "No sample in this page matches."

    page.fill("#search", "")
    page.select_option("#run", NAME)
    assert page.locator("#list mark.repeated").all_text_contents() == ["on on "]


def test_it_fits_a_laptop_and_a_phone(page):
    page.select_option("#kind", "errors")
    for summary in page.locator("summary").all():
        summary.click()
    for width in (1280, 360):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") == width
        charts = [each.bounding_box() for each in page.locator("figure svg").all()]
        assert len(charts) == 9 and all(
            box["width"] > 140 and box["x"] + box["width"] < width for box in charts
        )
