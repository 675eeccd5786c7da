"""Rich displays: what they say, and that users' text stays text."""

from html.parser import HTMLParser

import anyio
import pytest

import aiogpu
from tests import kernels
from tests.conformance.core import overriding

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]
MARKUP = "<img src=x>&amp;"
OUR_TAGS = {"div", "span", "b", "details", "summary", "svg", "g", "path", "rect", "text", "title"}


class Page(HTMLParser):
    def __init__(self, thing):
        super().__init__()
        self.text, self.tags, self._open = "", [], []
        self.feed(thing._repr_html_().encode().decode())
        assert not self._open and set(self.tags) <= OUR_TAGS

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self._open.append(tag)

    def handle_endtag(self, tag):
        assert self._open.pop() == tag

    def handle_data(self, data):
        self.text += data


async def test_displays_show_held_work_without_queueing_any(gpu):
    y = await gpu.zeros((2, 3), "i4")
    await gpu.fence()
    async with gpu.stream() as stream, gpu.trace() as trace:
        gate = kernels.hold(stream)
        y.fill(1)
        before = gpu.statistics()
        assert "1 unfinished" in Page(gpu).text
        assert "(2, 3) int32" in Page(y).text and "24 bytes" in Page(y).text
        assert "recording" in Page(trace).text and "No work has ended" in Page(trace).text
        assert gpu.statistics() == before
        gate.open()
    assert "stream 1" in Page(trace).text and "recording" not in Page(trace).text


async def test_a_device_shows_from_any_thread_and_once_closed(gpu):
    y = await gpu.zeros(4, "i4")
    assert gpu.info.name in (await anyio.to_thread.run_sync(Page, gpu)).text
    assert "readonly" in Page(y.readonly()).text
    y.release()
    await gpu.aclose()
    assert "closed" in Page(gpu).text and "released" in Page(y).text


async def test_a_program_shows_in_every_state(gpu):
    source = kernels.source(gpu.backend, "add")
    program = gpu.build(source)
    assert "pending" in Page(program).text
    unsigned = "unsigned int" if gpu.backend == "cuda" else "uint"
    assert f"int *y, int value, {unsigned} n" in Page(await program).text
    program = gpu.build(source)
    assert program.withdraw() and "withdrawn" in Page(program).text


async def test_users_text_is_escaped(gpu, tmp_path, logs):
    path = tmp_path / f"{MARKUP}.txt"
    wrong = kernels.source(gpu.backend, "add").replace("+= value;", f"+= nope; /* {MARKUP} */")
    path.write_text(wrong)
    async with gpu.trace() as trace:
        program = gpu.build(path)
        with pytest.raises(aiogpu.BuildError) as caught:
            await program
    for thing in (program, caught.value):
        assert f"y[i] += nope; /* {MARKUP} */" in Page(thing).text
    assert path.name in Page(program).text and path.name in Page(trace).text
    assert MARKUP in Page(await gpu.empty(1, [(MARKUP, "f4")])).text


async def test_an_odd_build_error_stays_small_and_whole():
    long = aiogpu.Diagnostic("\udcff.cl", 1, 50_001, MARKUP, source_line=" " * 50_000 + "culprit")
    bare = aiogpu.Diagnostic(None, None, None, "undefined reference")
    text = Page(aiogpu.BuildError(MARKUP, MARKUP * 50_000, [long, *[bare] * 99])).text
    assert "culprit" in text and "80 more" in text and len(text) < 30_000
    assert "its last words" in Page(aiogpu.BuildTimeoutError("stopped", "its last words")).text


@overriding(drawn_events=20)
async def test_a_long_trace_is_drawn_in_part_and_counted_in_full(gpu):
    y = await gpu.empty(4, "i4")
    async with gpu.trace() as trace:
        for value in range(123):
            y.fill(value)
    page = Page(trace)
    assert "first 20 events" in page.text and "fill123" in page.text
    assert 1 <= page.tags.count("g") <= 20
