"""No request makes an engine open a file or fetch a URL."""

import base64
import json

import pytest

from hostler_common.errors import BadRequest
from hostler_node.inference.media import require_inline_media

SHAPES = [
    '{"messages": [{"content": [{"type": "image_url", "image_url": {"url": %s}}]}]}',
    '{"messages": [{"content": [{"type": "image_url", "image_url": %s}]}]}',
    '{"messages": [{"content": [{"video_url": {"url": %s}}, {"type": "text", "text": "a"}]}]}',
    '{"messages": [{"content": [{"audio_url" : {"url" : %s}}]}]}',
    '{"messages": [{"content": [{"input_audio": {"data": %s, "format": "wav"}}]}]}',
    '{"messages": [{"content": [{"type": "image", "source": {"type": "url", "url": %s}}]}]}',
    '{"messages": [{"content": [{"type": "tool_result", "content": [{"source": {"url": %s}}]}]}]}',
    '{"input": [{"content": [{"type": "input_image", "image_url": %s}]}]}',
    '{"input": [{"content": [{"type": "input_file", "file_url": %s}]}]}',
    '{"input": [{"text": "a", "image": %s}]}',
    '{"prompt": "a", "image_data": [[%s]]}',
    '{"messages": [{"images": [%s]}]}',
    '{"messages": [{"content": [{"image_\\u0075\\u0072\\u006c": {"\\u0075\\u0072\\u006C": %s}}]}]}',
    '{"messages": [{"content": [{"image_url": {"url": %s, "url": "data:,"}}]}], "messages": []}',
    '{"messages": [{"type": "tool_use", "type": "message", "input": {"image_url": %s}}]}',
    '{"type": "tool_use", "input": [{"image": %s}]}',
    '{"messages": [{"content": [{"input_audio": {"type": "text", "data": %s}}]}]}',
    '{"tools": [{"url": 1}], "messages": [{"images": [%s]}]}',
    '{"messages": [{"images": [%s]}], "tools": [{"url": 1}]}',
    '{"messages": [{"content": [{"source": {"type": "base64", "data": %s}}]}]}',
    '{"messages": [{"content": [{"Image_URL": {"URL": %s}}]}]}',
]
LOCATIONS = ["/etc/a.conf", "file:///a.png", "a.png", "../a", "http://10.0.0.1/a", "HTTP://a"]
JPEG = base64.b64encode(b"\xff\xd8\xff\xe0 a JPEG").decode()


def check(shape, value, hosts=()):
    require_inline_media((shape % json.dumps(value)).encode(), hosts)


@pytest.mark.parametrize("shape", SHAPES)
def test_a_location_is_refused_wherever_an_engine_would_look_and_content_is_not(shape):
    for location in LOCATIONS:
        with pytest.raises(BadRequest, match="send the content as a data: URL"):
            check(shape, location)
    check(shape, f"data:image/jpeg;base64,{JPEG}")


@pytest.mark.parametrize("shape", SHAPES)
def test_a_long_string_is_judged_as_a_short_one(shape):
    for location in LOCATIONS:
        with pytest.raises(BadRequest):
            check(shape, location + "/." * 1000)
    check(shape, f"data:image/jpeg;base64,{JPEG * 1000}")


def test_a_copy_of_the_tools_hides_nothing():
    with pytest.raises(BadRequest):
        require_inline_media(b'{"messages": [{"image": "/a.png"}], "tools": [{"image": "/a.png"}]}', ())


def test_a_long_url_and_long_bare_base64_are_judged_whole():
    check(SHAPES[0], "https://cdn.example.com/a.png?signature=" + "a" * 5000, ["cdn.example.com"])
    require_inline_media(json.dumps({"images": [f"{JPEG}\n" * 1000]}).replace("/", "\\/").encode(), ())
    for path in ("/srv/" + "a" * 5000, "a" * 5000 + "/../photo.png"):
        with pytest.raises(BadRequest):
            check('{"image": %s}', path)


def test_bare_base64_passes_only_where_it_cannot_be_a_path():
    check('{"messages": [{"images": [%s]}]}', JPEG)
    check('{"messages": [{"content": [{"input_audio": {"data": %s}}]}]}', "//uQxAAA")
    for shape, path in (('{"image": %s}', "//srv/photo"), ('{"audio_url": {"url": %s}}', "data/clip")):
        with pytest.raises(BadRequest):
            check(shape, path)


def test_only_a_plain_url_of_an_allowed_host_is_let_through():
    check(SHAPES[0], "https://CDN.example.com:8443/a.png?size=2", ["cdn.example.com"])
    for url in (
        "cdn.example.com@10.0.0.1/",
        "cdn.example.com\\@10.0.0.1/",
        "cdn.example.com.evil.test/",
        "10.0.0.1#@cdn.example.com",
    ):
        with pytest.raises(BadRequest):
            check(SHAPES[0], f"http://{url}", ["cdn.example.com"])


@pytest.mark.parametrize(
    "shape",
    [
        '{"messages": [{"content": %s}], "tools": [{"parameters": {"image_url": {"default": "/a.png"}}}]}',
        '{"messages": [{"content": [{"type": "tool_use", "input": {"image": %s}}]}]}',
        '{"messages": [{"tool_calls": [{"function": {"arguments": {"video_url": %s}}}]}]}',
        '{"messages": [{"content": [{"source": {"type": "text", "data": %s}}, {"citations": [{"url": "http://a/"}]}]}]}',
        '{"audio": {"voice": "alloy"}, "metadata": {"image": %s}}',
    ],
)
def test_text_and_a_tools_own_data_may_name_anything(shape):
    check(shape, 'see {"image_url": "/etc/hosts"}')
