"""Actions on the web page, and assertions about it."""

from PIL import Image
from playwright.sync_api import expect

from support.servers import encode_image

IMAGE = {"name": "a.png", "mimeType": "image/png", "buffer": encode_image(Image.new("RGB", (160, 120)))}


def get_button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def open_view(page, client, view):
    page.goto(f"{client.base_url}/#{view}")
    if view == "review":
        expect(page.locator("#dismiss, #reject")).to_be_enabled()


def add_image(page, client):
    open_view(page, client, "try")
    page.locator("#files").set_input_files(IMAGE)


def expect_labels(page, *labels):
    expect(page.locator(".detection > button .label")).to_have_text(list(labels))


def read_saved_groups(page, review):
    expect(page.locator("#saved")).not_to_have_text("Saving…")
    return [(group.category_ids, group.name) for group in review.groups]


def hold_requests(page, pattern):
    """Delay the requests that match `pattern`, and return a function that releases them."""
    page.route(pattern, lambda route: None)
    return lambda: page.unroute(pattern)


def drag_box(page, box):
    """Draw `box`, in pixels of a 160 x 120 image, in the box editor."""
    frame = page.locator("dialog .image").bounding_box()
    left, top, right, bottom = (value * frame["width"] / 160 for value in box)
    page.mouse.move(frame["x"] + right, frame["y"] + bottom)
    page.mouse.down()
    page.mouse.move(frame["x"] + left, frame["y"] + top)
    page.mouse.up()


def start_lesson(page, client, review):
    review.name(1, "lime")
    open_view(page, client, "learn")
    get_button(page, "Learn").dblclick(delay=100)
    expect(page.get_by_label("Training")).to_be_visible()
