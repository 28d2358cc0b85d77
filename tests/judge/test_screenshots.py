import base64
import io
import random
import re

import pytest
from PIL import Image

from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.judge import screenshots
from pytest_reeval.judge.screenshots import MAX_SIDE_PIXELS, fit_images

GOOD = {"reason": "It is.", "score": 1}


def png(image):
    image.save(file := io.BytesIO(), "PNG", compress_level=1)
    return file.getvalue()


def opened(data):
    return Image.open(io.BytesIO(data))


def plain(width, height, color="white"):
    return png(Image.new("RGB", (width, height), color))


def noise(width, height):
    return Image.frombytes("RGB", (width, height), random.Random(1).randbytes(width * height * 3))


def test_an_ordinary_screenshot_is_sent_as_it_is():
    images = {"home": plain(1920, 1080)}
    assert fit_images(images) == images


@pytest.mark.parametrize("size", [(40, 16_384), (9000, 40), (1, 2001)])
def test_every_pixel_of_a_large_page_is_in_a_part_that_says_where_it_is(size):
    page, rebuilt = noise(*size), Image.new("RGB", size)
    (whole, _), *parts = fitted = fit_images({"home": png(page)}).items()

    for name, data in parts:
        top, _, left, *_ = map(int, [*re.findall(r"\d+", name), 0])
        rebuilt.paste(opened(data), (left, top))
    assert rebuilt.tobytes() == page.tobytes()
    assert whole.startswith(f"home (all of its {size[0]} by {size[1]} pixels")
    assert all(max(opened(data).size) <= MAX_SIDE_PIXELS for _, data in fitted)


def test_a_wide_window_is_scaled_and_not_cut():
    assert opened(fit_images({"home": plain(2560, 1440)})["home"]).size == (2000, 1125)


def test_an_image_of_too_many_bytes_keeps_its_pixels():
    fitted = fit_images({"photo": png(noise(1400, 1000))})["photo"]
    assert (len(fitted) <= screenshots.MAX_BYTES, opened(fitted).size) == (True, (1400, 1000))


def test_too_many_bytes_in_all_are_scaled_only_while_they_can_be_read(monkeypatch):
    monkeypatch.setattr(screenshots, "MAX_TOTAL_BYTES", 100_000)
    photo = png(noise(200, 200))
    assert sum(map(len, fit_images(dict.fromkeys("abcde", photo)).values())) <= 100_000
    with pytest.raises(ReevalError, match="Name fewer") as caught:
        fit_images({str(n): photo for n in range(20)})
    assert caught.value.code is Code.LIMIT_EXCEEDED


def test_too_many_images_share_sheets():
    fitted = fit_images({f"page {n}": plain(30, 20, (n, 0, 0)) for n in range(150)})
    name, sheet = list(fitted.items())[-1]
    assert (len(fitted), name.split(" (")[0]) == (75, "page 148; page 149")
    assert [opened(sheet).getpixel((0, y))[0] for y in (0, -1)] == [148, 149]
    with pytest.raises(ReevalError, match="401 images"):
        fit_images(dict.fromkeys(map(str, range(401)), plain(1, 1)))


def test_a_damaged_file_is_named():
    with pytest.raises(ReevalError, match='"home" is not a whole PNG'):
        fit_images({"home": plain(10, 3000)[:60]})


def images_in(request):
    sources = (part.get("source") for part in request.body["messages"][0]["content"])
    return [opened(base64.b64decode(source["data"])) for source in sources if source]


@pytest.mark.parametrize(
    "refusal",
    ["Too many images provided. This model supports up to 5 images", "prompt is too long"],
)
async def test_a_model_that_takes_fewer_images_is_asked_again(provider, grade, refusal):
    provider.sends(400, {"error": {"message": refusal}}).says(GOOD)
    answer = await grade(model="anthropic/m", images={"home": plain(100, 9000)})

    first, second = map(images_in, provider.requests)
    assert (answer.score, len(first), len(second)) == (1, 8, 4)
    assert all(max(image.size) <= MAX_SIDE_PIXELS for image in first + second)


async def test_and_only_while_they_can_be_read(provider, grade):
    provider.sends(400, {"error": {"message": "Too many images"}})
    with pytest.raises(ReevalError, match="Too many images"):
        await grade(model="anthropic/m", images={"home": plain(100, 9000)})
    assert [len(images_in(request)) for request in provider.requests] == [8, 4, 2]
