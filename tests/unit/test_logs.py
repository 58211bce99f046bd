"""Logs are whole, in order and readable."""

import asyncio
import io
import re
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.console import Console
from rich.progress import Progress
from tqdm import tqdm

from airflow_provider_kinetic.core.monitor import log_relay
from airflow_provider_kinetic.core.monitor.log_relay import LogRelay
from airflow_provider_kinetic.runtime.contract.store_layout import JobFiles
from airflow_provider_kinetic.runtime.process.masking import Masker
from airflow_provider_kinetic.runtime.process.terminal import MAX_LINE_LENGTH, Terminal
from airflow_provider_kinetic.runtime.stores import Stores
from tests.jobs import new_record

CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f-\x9f]")


def show(chunks, secrets=(), seconds_a_chunk=0.0):
    now = 0.0
    terminal = Terminal(Masker(secrets), lambda: now)
    lines = []
    for chunk in chunks:
        lines += terminal.feed(chunk)
        now += seconds_a_chunk
    return lines + terminal.close()


def cut(data, places):
    bounds = [0, *sorted(place % (len(data) + 1) for place in places), len(data)]
    return [data[start:end] for start, end in zip(bounds, bounds[1:], strict=False)]  # noqa: RUF007


class Writes(io.StringIO):
    def __init__(self):
        super().__init__()
        self.chunks = []

    def write(self, text):
        self.chunks.append(text.encode())


def test_tqdm_gives_a_line_every_few_seconds_and_the_final_one():
    output = Writes()
    for _ in tqdm(range(1000), file=output, mininterval=0, miniters=1):
        pass
    lines = show(output.chunks, seconds_a_chunk=0.03)
    assert 8 <= len(lines) <= 12
    assert "1000/1000" in lines[-1]


def test_nested_tqdm_bars_do_not_flood():
    output = Writes()
    for _ in tqdm(range(5), file=output, mininterval=0):
        for _ in tqdm(range(200), file=output, mininterval=0, miniters=1, leave=False):
            pass
    lines = show(output.chunks, seconds_a_chunk=0.005)
    assert len(lines) < 15
    assert "5/5" in lines[-1]
    assert not CONTROL.search("".join(lines))


@pytest.mark.parametrize("say", [print, tqdm.write])
def test_lines_printed_among_nested_bars_are_all_kept(say):
    output = Writes()
    for epoch in tqdm(range(5), file=output, mininterval=0):
        for _ in tqdm(range(50), file=output, mininterval=0, miniters=1, leave=False):
            pass
        say(f"loss {epoch}", file=output)
    lines = show(output.chunks, seconds_a_chunk=0.01)
    assert re.findall(r"loss (\d)", "\n".join(lines)) == list("01234")


def test_lines_printed_above_rich_bars_are_all_kept():
    output = Writes()
    with Progress(
        console=Console(file=output, force_terminal=True), auto_refresh=False
    ) as progress:
        bars = [progress.add_task(name, total=200) for name in ("train", "eval")]
        for step in range(200):
            progress.update(bars[0], advance=1, refresh=True)
            if step % 50 == 0:
                progress.console.print("loss", step)
    lines = show(output.chunks, seconds_a_chunk=0.05)
    assert [line for line in lines if "loss" in line] == [f"loss {n}" for n in (0, 50, 100, 150)]
    assert len(lines) < 20


@pytest.mark.slow
def test_logging_shows_from_info_up_unless_the_function_sets_it_up(jobs):
    jobs.run(
        "import logging\nlog = logging.getLogger('x')\ndef main(): log.debug('a'); log.info('b')"
    )
    jobs.run("import logging as l\ndef main(): l.basicConfig(format='>%(message)s'); l.info('c')")
    assert jobs.lines == ["b", ">c"]


def test_bar_that_stands_still_is_shown_once():
    now = 0
    terminal = Terminal(Masker(), lambda: now)
    assert terminal.feed(b"\r10%") == []
    now = 10
    assert terminal.idle() == ["10%"]
    now = 20
    assert terminal.idle() == []


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (b"a\r\n\r\nb", ["a", "", "b"]),
        (b"\x1b[1;32mgreen\x1b[0m\tand\x00\x07 more\n", ["green\tand more"]),
        (b"bad \xff\xfe end \xe2\x82", ["bad \ufffd\ufffd end \ufffd"]),
        (b"work /\b-\b\\\bdone\n", ["work done"]),
        (b"\x1b(B\x1b[mplain\n", ["plain"]),
        (b"same\nsame\n", ["same", "same"]),
        (b"\x1b]0;title\x07text\n", ["text"]),
    ],
)
def test_terminal(data, expected):
    assert show([data]) == expected


noise = st.lists(
    st.sampled_from([b"\r", b"\n", b"\b", b"\x1b[A", b"\x1b[31m", "é€".encode()])
    | st.binary(max_size=6)
).map(b"".join)


@given(noise, st.lists(st.integers(0, 999)))
def test_any_bytes_give_clean_lines_wherever_they_are_torn(data, places):
    lines = show(cut(data, places))
    assert lines == show([data])
    assert not CONTROL.search("".join(lines))


@given(st.integers(-40, 40), st.lists(st.integers(0, 99_999), max_size=5))
def test_secret_is_masked_where_a_huge_line_is_split(offset, places):
    before, after = "a" * (MAX_LINE_LENGTH + offset), "b" * MAX_LINE_LENGTH
    lines = show(cut(f"{before}hunter2-hunter2{after}\n".encode(), places), ["hunter2-hunter2"])
    assert "".join(lines) == f"{before}***{after}"
    assert max(map(len, lines)) <= MAX_LINE_LENGTH


@pytest.mark.slow
def test_job_with_hostile_output(jobs):
    source = r"""
        import os, subprocess, sys
        def main():
            os.write(1, b"torn \xe2\x82"); os.write(1, b"\xac\n\n\xff\n")
            print("x" * 1_000_000, file=sys.stderr)
            subprocess.run(["echo", "from a child"])
            print("7| like a numbered line \u2028 \udc80")
            print("no newline", end="")
            return "done"
    """
    job = jobs.start(source)
    assert jobs.result(job) == "done"
    assert jobs.lines[:3] == ["torn €", "", "\ufffd"]
    assert "".join(jobs.lines[3:-3]) == "x" * 1_000_000
    assert jobs.lines[-3:] == [
        "from a child",
        "7| like a numbered line \u2028 \\udc80",
        "no newline",
    ]
    assert [line for _, run in job.files.read_log(1, 0, 0) for line in run] == jobs.lines


@pytest.mark.slow
def test_reader_that_comes_back_gets_each_line_once(jobs):
    job = jobs.start(
        "import time\ndef main():\n for n in range(20_000): print(n); n % 1000 or time.sleep(0.1)"
    )

    async def watch_briefly():
        waiting = asyncio.create_task(job.wait(jobs.listener, "test"))
        seen = len(jobs.lines)
        while len(jobs.lines) < seen + 2000:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        waiting.cancel()
        await asyncio.wait([waiting])

    for _ in range(2):
        asyncio.run(watch_briefly())
    jobs.result(job)
    assert jobs.lines == [str(n) for n in range(20_000)]


class FaultyStream:
    def __init__(self, numbers):
        self.numbers = numbers

    async def logs(self, record, host):
        yield b"a line from elsewhere\n"
        for number in self.numbers:
            yield b"%d| line %d\n" % (number, number)


@given(streamed=st.lists(st.integers(1, 30)), starts=st.sets(st.integers(2, 30)))
def test_relay_mends_a_stream_that_repeats_drops_and_reorders(tmp_path_factory, streamed, starts):
    files = JobFiles(Stores().open(str(tmp_path_factory.mktemp("store"))), "job-1")
    bounds = [1, *sorted(starts), 31]
    for first, end in zip(bounds, bounds[1:], strict=False):  # noqa: RUF007
        files.write_log(1, 0, first, b"".join(b"line %d\n" % n for n in range(first, end)))
    record = new_record()
    lines = []
    relay = LogRelay(FaultyStream(streamed), files, record, "test", lines.append)

    async def follow():
        await relay.drain(5)
        await relay.finish()

    asyncio.run(follow())
    assert lines == [f"line {n}" for n in range(1, 31)]


@pytest.mark.slow
def test_relays_take_turns_to_save_their_cursors_and_all_save_at_the_end(tmp_path, monkeypatch):
    monkeypatch.setattr(log_relay, "CURSOR_INTERVAL", 0.01)
    store, lines = Stores().open(str(tmp_path)), []

    def relays():
        for number in range(100):
            files = JobFiles(store, f"job-{number}")
            yield LogRelay(FaultyStream([1]), files, new_record(), "test", lines.append)

    async def watch(relay):
        await relay.load_cursor()
        await relay.drain(5)
        return relay

    async def watch_all():
        began = time.monotonic()
        watching = await asyncio.gather(*map(watch, relays()))
        await asyncio.sleep(0.5)
        saves = sum(path.is_file() for path in tmp_path.rglob("*"))
        seconds = time.monotonic() - began
        await asyncio.gather(*(relay.close() for relay in watching))
        return saves, seconds

    saves, seconds = asyncio.run(watch_all())
    assert saves <= 11 + 10 * seconds
    asyncio.run(watch_all())
    assert lines == ["line 1"] * 100
