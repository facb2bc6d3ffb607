"""The web page, in headless Chromium."""

import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from itertools import combinations

import pytest
from PIL import ExifTags, Image
from playwright.sync_api import expect, sync_playwright
from support.fake_server import DOG, FakeDetector, run_fake_server, write_audit_directory
from support.page import (
    IMAGE,
    add_image,
    drag_box,
    expect_labels,
    get_button,
    hold_requests,
    open_view,
    read_saved_groups,
    start_lesson,
)
from support.paths import TESTS_DIRECTORY
from support.samples import find_single_object_images, make_sample, write_files
from support.servers import TIMEOUT_SECONDS, run_server, write_discovery_directory
from support.waiting import wait_until

import kindof
from kindof import Detection, Detector
from kindof.auditing.findings import FINDINGS_FILE, write_records
from kindof.data import DataSource
from kindof.discovery import Review
from kindof.discovery.review.comparison import compare_models
from kindof.model.files import find_model
from kindof.server.access import AccessPolicy
from kindof.server.audit_review import AuditReview, FindingDecision

CHROMIUM = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
MARKUP = "<b>x</b>"
TOKEN = "0123456789abcdef"
PHONE = {"width": 390, "height": 700}
LAPTOP = {"width": 1280, "height": 720}
# Caps the page's polling intervals, of up to 2 s, and leaves the longer duration of a toast.
FAST_POLLING_SCRIPT = """{
  const original = setTimeout;
  window.setTimeout = (callback, ms) => original(callback, ms <= 2000 ? Math.min(ms, 250) : ms);
}"""
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on PATH")


@pytest.fixture(scope="module")
def shared_page():
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=CHROMIUM, args=["--disable-gpu", "--disable-quic"]
        )
        context = browser.new_context(reduced_motion="reduce")
        context.add_init_script(FAST_POLLING_SCRIPT)
        yield context.new_page()


@pytest.fixture
def page(shared_page):
    """A page that fails the test if it throws an error or requests a URL outside loopback."""
    errors = []
    urls = []
    listeners = {"pageerror": lambda error: errors.append(error), "request": lambda r: urls.append(r.url)}
    for event, listener in listeners.items():
        shared_page.on(event, listener)
    shared_page.set_viewport_size(LAPTOP)
    yield shared_page
    shared_page.unroute_all()
    shared_page.goto("about:blank")
    for event, listener in listeners.items():
        shared_page.remove_listener(event, listener)
    assert not errors
    assert all(url.removeprefix("blob:").startswith("http://127.0.0.1:") for url in urls)


@pytest.fixture
def review(tmp_path):
    return Review(write_discovery_directory(tmp_path))


@pytest.fixture
def client(review):
    with run_fake_server(review.directory) as client:
        yield client


@pytest.fixture
def half_size_voc(tmp_path):
    """The shipped model at half its input size, which is enough for large objects."""
    directory = shutil.copytree(find_model("voc"), tmp_path / "voc")
    spec = json.loads((directory / "model.json").read_bytes())
    spec["preprocessing"]["size"] //= 2
    (directory / "model.json").write_text(json.dumps(spec))
    return directory


def test_named_group_is_learned_and_detected(page, real_data_directory, half_size_voc, tmp_path):
    samples = DataSource(real_data_directory / "coco").read_split("train").samples
    *images, held_out_image = list(find_single_object_images(samples, "pizza"))[:8]
    detector = Detector.load(half_size_voc, device="cpu", compiled=False)
    review_directory = tmp_path / "test"  # must not be mistaken for a test split
    kindof.discover(images, review_directory, model=detector)
    learned_boxes = page.locator("#viewer .box.known", has_text=MARKUP)
    with run_server(half_size_voc, review_directory) as client:
        page.goto(str(client.base_url))
        with page.expect_file_chooser() as chooser:
            get_button(page, "Choose images").click()
        chooser.value.set_files(held_out_image)
        expect(page.locator("#viewer .box.unknown").first).to_be_visible()
        expect(learned_boxes).to_have_count(0)

        page.get_by_role("link", name="Review").click()
        page.get_by_label("Class name").fill(MARKUP)
        get_button(page, "Name").click()
        expect(page.locator("#groups .named b")).to_have_text(MARKUP)

        page.get_by_role("link", name="Learn", exact=True).click()
        get_button(page, "Learn").click()
        expect(get_button(page, "Stop")).to_be_visible()
        expect(get_button(page, "Stop")).to_be_hidden(timeout=1000 * TIMEOUT_SECONDS)
        assert client.get("/learn").json()["progress"]["problem"] is None
        expect(page.locator("#served")).to_contain_text("21 classes")
        expect(page.locator("#report tbody th").first).to_have_text(f"{MARKUP}found by this name")
        expect(page.locator("#checks tbody th").first).to_contain_text("old classes")

        page.get_by_role("link", name="Try it").click()
        expect(learned_boxes.first).to_be_visible()
        page.locator(".detection.known", has_text=MARKUP).first.click()
        expect(page.locator(".profile .label").last).to_have_text(MARKUP)
        assert page.locator("b").filter(has_text=re.compile("^x$")).count() == 0

        page.get_by_role("link", name="Learn", exact=True).click()
        get_button(page, "Go back").click()
        expect(page.locator("#served span")).to_have_text("20 classes")
        assert client.get("/model").json()["classes"] == detector.classes


def test_lowering_the_threshold_removes_no_box_and_keeps_the_selection(page, client):
    add_image(page, client)
    expect_labels(page, "dog", "unknown animal: fox?")
    frame = page.locator("#viewer img").bounding_box()
    drawn = page.locator(".box.known").bounding_box()
    corner = [(drawn[axis] - frame[axis]) * 160 / frame["width"] for axis in "xy"]
    assert corner == pytest.approx(DOG.box[:2], abs=0.5)
    page.locator(".box.known").click()
    page.get_by_label("Threshold").press("ArrowLeft")
    expect_labels(page, "dog", "unknown animal: fox?", "cat")
    expect(page.get_by_label("Threshold")).to_be_focused()
    expect(page.locator(".profile")).to_have_text(
        re.compile(r"0\.62 is the confidence.* fits each kind:dog91%")
    )
    page.get_by_label("Threshold").fill("0.5")
    expect_labels(page, "dog")


def test_each_label_is_uncovered_and_selects_its_box_without_scrolling(page):
    boxes = [(20 + 3 * index, 40 + index, 140 - 5 * index, 90 - index) for index in range(7)]
    objects = [Detection(box, 0.9, f"long label {index}", True) for index, box in enumerate(boxes)]
    with run_fake_server(objects=objects) as client:
        add_image(page, client)
        expect(page.locator(".tag:visible")).to_have_count(len(objects))
        for viewport in LAPTOP, PHONE:
            page.set_viewport_size(viewport)
            page.evaluate("new Promise(requestAnimationFrame)")
            labels = page.locator(".tag").evaluate_all("tags => tags.map(t => t.getBoundingClientRect())")
            for a, b in combinations(labels, 2):
                overlap_width = min(a["right"], b["right"]) - max(a["left"], b["left"])
                assert min(overlap_width, min(a["bottom"], b["bottom"]) - max(a["top"], b["top"])) < 0.1
        for label, detection in zip(labels, objects, strict=True):
            page.mouse.click(label["x"] + label["width"] / 2, label["y"] + label["height"] / 2)
            expect(page.locator("[aria-expanded=true] .label")).to_have_text(detection.label)
        assert page.evaluate("scrollY") == 0


def test_dropped_directory_adds_images_that_can_be_renamed_and_removed(page, tmp_path):
    files = {f"{index}.png": (160, 120) for index in range(1, 6)} | {"notes.txt": "", ".hidden.png": ""}
    directory = write_files(
        tmp_path / "images", files | {"z/bad.jpg": "text", "z/huge.jpg": bytes(2 * 10**6)}
    )
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.new("RGB", (200, 160)).save(directory / "0.jpg", "WEBP", exif=exif)
    page.set_viewport_size(PHONE)
    with run_fake_server(megabytes=1) as client:
        open_view(page, client, "try")
        expect(get_button(page, "Choose images")).to_be_visible()
        session = page.context.new_cdp_session(page)
        data = {"items": [], "files": [str(directory)], "dragOperationsMask": 1}
        for event in "dragEnter", "dragOver", "drop":
            session.send("Input.dispatchDragEvent", {"type": event, "x": 200, "y": 300, "data": data})
        expect(page.locator(".thumbnail")).to_have_count(8)
        expect(page.locator("#viewer img")).to_have_js_property("naturalHeight", 200)
        expect(page.locator(".thumbnail .spinner")).to_have_count(0)
        directory.rename(tmp_path / "renamed")
        page.keyboard.type("j" * 7)
        expect(get_button(page, "huge.jpg")).to_be_in_viewport(ratio=1)
        for message in "exceeds the limit of 1 MB", "Not an image":
            expect(page.get_by_role("alert")).to_contain_text(message)
            page.keyboard.press("Delete")
        expect_labels(page, "dog", "unknown animal: fox?")
        get_button(page, "Remove").dblclick()
        expect(page.locator(".thumbnail")).to_have_count(5)


def test_text_and_example_prompts_are_added_and_removed(page, client):
    add_image(page, client)
    page.get_by_label("Also find").fill("invalid")
    get_button(page, "Find").click()
    expect(page.get_by_role("alert")).to_contain_text("needs the text encoder")
    get_button(page, "Remove invalid").click()
    page.get_by_label("Also find").press_sequentially(f"owl, {MARKUP}\n")
    expect_labels(page, "owl", MARKUP, "dog", "unknown animal: fox?")
    get_button(page, "Draw an example").click()
    drag_box(page, (40, 30, 120, 90))
    page.keyboard.type("cereal\n")
    box = page.locator(".box.prompted", has_text="cereal")
    expect(box).to_have_attribute("style", re.compile("left: 25%; top: 25%; width: 50%; height: 50%;"))
    get_button(page, "Remove owl").click()
    expect_labels(page, MARKUP, "cereal", "dog", "unknown animal: fox?")


def test_lost_cookie_shows_sign_in_form_and_loses_no_decision(page, review):
    def sign_in(token):
        page.get_by_label("Token").fill(token)
        get_button(page, "Sign in").click()

    with run_fake_server(review.directory, access_policy=AccessPolicy(token=TOKEN)) as client:
        page.goto(f"{client.base_url}/#review")
        sign_in("wrong")
        expect(page.get_by_role("alert")).to_have_text("The token is invalid.")
        sign_in(TOKEN)
        expect(get_button(page, "Dismiss")).to_be_enabled()
        release_requests = hold_requests(page, re.compile("/(model|review$|.*/dismiss)"))
        page.keyboard.press("d")
        page.context.clear_cookies()
        release_requests()
        sign_in(TOKEN)
        expect(page.locator("#saved")).to_have_text("✓ Saved")
        assert review.get_group(1).state == "dismissed"
        page.goto(f"{client.base_url}/docs")
        expect(page.locator("details[open]")).to_contain_text("detections.box")
        header = re.search(
            '-H "(.*?): (.*?)"', page.locator("pre").inner_text().replace("$KINDOF_TOKEN", TOKEN)
        )
        assert client.post("/predict", files={"image": IMAGE["buffer"]}, headers=[header.groups()]).is_success


def test_keyboard_decisions_and_redrawn_box_are_saved(page, client, review):
    content = json.loads(review.path.read_bytes())
    content["categories"][2]["suggested_name"] = "lemon"
    review.path.write_text(json.dumps(content))
    open_view(page, client, "review")
    for key in "ArrowRight", "ArrowRight", "Space", "b":
        page.keyboard.press(key)
    expect(page.locator("dialog img")).to_have_js_property("naturalWidth", 160)
    drag_box(page, (10, 20, 70, 100))
    page.keyboard.press("Enter")
    expect(page.locator("#saved")).to_have_text("✓ Saved")
    expect(page.get_by_label("Crop 2", exact=True)).to_be_focused()
    assert review.get_crop(2)[2:] == ((10, 20, 70, 100), False)
    page.keyboard.type("jm\n")
    expect(page.locator("#group-title h1")).to_have_text("groups 1, 2")
    page.keyboard.type(f"n{MARKUP}\n\n")  # the second Enter must not accept the suggestion
    page.keyboard.press("Escape")
    assert read_saved_groups(page, review) == [([1, 2], MARKUP), ([3], "group 3")]
    page.keyboard.type("s\n")
    assert read_saved_groups(page, review) == [([1, 2], MARKUP), ([3], "lemon")]


def test_names_typed_before_a_response_are_saved_whole_or_reported(page, client, review):
    page.set_viewport_size(PHONE)
    open_view(page, client, "review")
    release_requests = hold_requests(page, "**/name?*")
    page.keyboard.type("ncup\nobject\nca")
    expect(page.locator("#groups [aria-current=true]")).to_be_in_viewport(ratio=1)
    release_requests()
    expect(page.get_by_role("alert")).to_contain_text("group 2 as “object”. 'object' is reserved")
    page.keyboard.type("ke\nclock\nundo\n")  # with no open group left, letters are not shortcuts
    assert read_saved_groups(page, review) == [([1], "cup"), ([2], "clock"), ([3], "cake")]
    expect(page.get_by_role("alert")).to_have_count(0)


def test_double_click_or_held_key_dismisses_one_group(page, client, review):
    open_view(page, client, "review")
    get_button(page, "Dismiss").hover()
    for click_count in 1, 2:
        page.mouse.down(click_count=click_count)
        page.mouse.up(click_count=click_count)
        expect(get_button(page, "Dismiss")).to_be_enabled()
    for _ in range(2):
        page.keyboard.down("d")
        expect(get_button(page, "Dismiss")).to_be_enabled()
    page.keyboard.up("d")
    assert read_saved_groups(page, review) == [([1], "dismiss"), ([2], "dismiss"), ([3], "group 3")]


def test_merge_keeps_or_asks_for_the_name_and_dismissal_keeps_the_merge(page, client, review):
    review.name(1, "lime")
    review.dismiss(2)
    review.name(3, "lemon")
    page.goto(f"{client.base_url}/#review")
    page.locator("#groups .group").first.click()
    page.keyboard.type("m\n")
    assert read_saved_groups(page, review) == [([1, 2], "lime"), ([3], "lemon")]
    page.keyboard.type("m\n")
    expect(page.locator("#dialog-title")).to_have_text("Which name do you want to keep?")
    page.keyboard.type("j\n")
    assert read_saved_groups(page, review) == [([1, 2, 3], "lime")]
    get_button(page, "Dismiss").click()
    assert read_saved_groups(page, review) == [([1, 2, 3], "dismiss")]
    page.keyboard.type("jr")
    assert read_saved_groups(page, review) == [([1, 2, 3], "group 1")]


def test_page_shows_but_never_overwrites_or_undoes_decisions_of_another(page, client, review):
    def name_in_other_page(number, name):
        url = f"/review/{review.run_id}/groups/{number}/name"
        client.post(url, json={"name": name}, headers={"Kindof-Client": "other"})

    open_view(page, client, "review")
    page.keyboard.press("d")
    expect(page.locator("#saved")).to_have_text("✓ Saved")
    name_in_other_page(3, "lemon")
    expect(page.locator("#groups b")).to_have_text(["group 1", "group 2", "lemon"])
    release_requests = hold_requests(page, "**/dismiss?*")
    page.keyboard.press("d")
    name_in_other_page(2, "lime")
    release_requests()
    expect(page.get_by_role("alert")).to_contain_text("Group 2 has changed, and is now named 'lime'")
    page.keyboard.press("u")
    expect(page.locator(".toast")).to_have_text("Undone: dismiss group 1")
    assert read_saved_groups(page, review) == [([1], "group 1"), ([2], "lime"), ([3], "lemon")]


def test_audit_is_decided_by_keyboard_and_written(page, tmp_path):
    directory = write_audit_directory(tmp_path)
    with run_fake_server(directory) as client:
        open_view(page, client, "review")
        for key, title in (
            ("a", "No cat here"),
            ("a", "Missing dog"),
            ("u", "No cat here"),
            ("r", "Missing dog"),
        ):
            page.keyboard.press(key)
            expect(page.locator("#group-title h1")).to_have_text(title)
            expect(get_button(page, "Reject")).to_be_enabled()
        page.keyboard.press("b")
        drag_box(page, (15, 65, 55, 115))
        page.keyboard.press("Enter")
        page.keyboard.type("nfox\n")
        expect(get_button(page, "Accept")).to_be_enabled()
        page.keyboard.press("Enter")  # without a name, it must not accept the next finding
        page.keyboard.press("Escape")
        page.keyboard.press("w")
        expect(page.locator("#written")).to_contain_text("Written with 3 corrections")
    [sample] = DataSource(directory / "corrected").read_split("train").samples
    assert sample.labels == ("cat", "cat", "dog", "fox")
    assert sample.boxes.tolist() == [
        [10, 10, 50, 50],
        [80, 10, 120, 50],
        [15, 65, 55, 115],
        [80, 60, 120, 110],
    ]


def test_typed_name_deletes_no_box_and_unedited_box_is_not_saved(page, tmp_path):
    review = AuditReview(write_audit_directory(tmp_path))
    with run_fake_server(review.directory) as client:
        open_view(page, client, "review")
        page.keyboard.type("nfox\n")
        expect(page.locator("#group-title h1")).to_have_text("No cat here")
        expect(get_button(page, "Accept")).to_be_enabled()
        page.keyboard.type("owl\n")
        page.keyboard.press("Escape")
        page.keyboard.type("jb")
        page.locator("#save-box").click()
        expect(page.locator("#saved")).to_have_text("✓ Saved")
    assert review.decisions == [FindingDecision(1, "accepted", label="fox"), FindingDecision(3, "accepted")]


def test_next_open_finding_is_selected_beyond_those_loaded(page, tmp_path):
    review = AuditReview(write_audit_directory(tmp_path))
    findings = [replace(review.get_finding(3), id=id_) for id_ in range(1, 202)]
    write_records(review.directory / FINDINGS_FILE, findings)
    decisions = [{"id": id_, "state": "rejected"} for id_ in range(2, 201)]
    review.path.write_text(json.dumps({"decisions": decisions}))
    with run_fake_server(review.directory) as client:
        open_view(page, client, "review")
        page.keyboard.press("r")
        expect(page.locator("#group-title p")).to_contain_text("Finding 201")


def test_prediction_is_shown_under_the_model_that_made_it(page, client, review):
    start_lesson(page, client, review)
    open_view(page, client, "try")
    expect(get_button(page, "Choose images")).to_be_visible()
    release_requests = hold_requests(page, re.compile("/(model|learn)$"))
    (review.directory / "command").write_text("finish")
    wait_until(lambda: client.get("/model").json()["name"] == "lesson-1")
    with page.expect_request_finished(lambda request: "/predict" in request.url):
        page.locator("#files").set_input_files(IMAGE)
    expect(page.locator("#viewer img")).to_be_visible()
    expect_labels(page)  # the page has not yet learned of the new model
    release_requests()
    expect_labels(page, "lesson-1")
    expect(page.locator("#served b")).to_have_text("lesson-1")
    open_view(page, client, "learn")
    get_button(page, "Go back").click()
    expect(page.locator("#served b")).to_have_text("original")
    open_view(page, client, "try")
    expect_labels(page, "dog", "unknown animal: fox?")


def test_group_named_during_a_lesson_waits_and_late_stop_keeps_the_model(page, client, review):
    start_lesson(page, client, review)
    review.name(3, "lemon")
    expect(page.locator("#waiting b")).to_have_text(["lemon"])
    expect(page.locator("#included b")).to_have_text(["lime"])
    (review.directory / "command").write_text("write and hang")
    expect(page.get_by_text("Switching to the new model")).to_be_visible()
    get_button(page, "Stop").click()
    expect(page.locator("#job .callout")).to_contain_text("already written")
    expect(page.locator("#served b")).to_have_text("lesson-1")
    expect(page.locator("#waiting b")).to_have_text(["lemon"])


def test_stopped_failed_and_forgetting_lessons_say_so(page, client, review):
    start_lesson(page, client, review)
    get_button(page, "Stop").click()
    expect(page.locator("#job .callout")).to_have_text("The job was stopped, and the model is unchanged.")
    for command, message in ("crash", "exited with code 3"), ("forget", "old classes lost too much"):
        (review.directory / "command").write_text(command)
        get_button(page, "Learn").click()
        expect(page.get_by_role("alert")).to_contain_text(message)
    expect(page.locator("#job td")).to_have_text(["70.0", "66.0", "80.0", "70.0"])
    expect(page.locator("#served b")).to_have_text("original")
    review.name(3, "lemon")
    expect(page.get_by_role("alert")).to_contain_text("The decisions have changed")
    expect(get_button(page, "Learn anyway")).to_be_hidden()
    review.undo()
    get_button(page, "Learn anyway").click()
    expect(page.locator("#checks td")).to_have_text(["70.0", "66.0", "80.0", "70.0"])


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_server_killed_during_a_lesson_is_reported(page, review):
    with run_fake_server() as client:
        open_view(page, client, "learn")
        expect(page.get_by_role("heading")).to_have_text("No directory is under review")
    port = client.base_url.port
    command = [sys.executable, "-m", "support.fake_server", review.directory, str(port)]
    with subprocess.Popen(command, env=os.environ | {"PYTHONPATH": str(TESTS_DIRECTORY)}) as server:
        try:
            start_lesson(page, client, review)
        finally:
            server.kill()
    expect(page.locator("#job h1")).to_have_text("Connection lost")
    with run_fake_server(review.directory, port=port):
        expect(page.locator("#job .callout")).to_contain_text("The server stopped during the job")
        expect(get_button(page, "Learn")).to_be_enabled()


def test_report_counts_a_larger_box_on_a_dismissed_object(page, client, review):
    image_path = review.directory / review.get_image(1).file_name
    sample = replace(make_sample(("dismiss", (30, 30, 60, 60))), path=image_path)
    [box] = sample.boxes
    before, after = (
        FakeDetector("model", [Detection(tuple(box + margin), 0.9, "animal", False)])
        for margin in ([0, 0, 0, 0], [-20, -20, 20, 20])
    )
    [change] = compare_models([sample], before, after).changes
    report = {"run": review.run_id, "changes": [vars(change)], "examples": [], "warnings": []}
    report |= {"others": 0, "others_kept": 0, "photographs": 1}
    write_files(review.directory / "models/lesson-1", {"model.json": "", "lesson.json": report})
    open_view(page, client, "learn")
    get_button(page, "Serve").click()
    expect(page.locator("#report tbody tr")).to_have_text("dismissed objectsstill reported1 of 11 of 1")
