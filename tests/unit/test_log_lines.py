"""Each line of a log once and in order, however the stream is cut."""

import tracemalloc

from hypothesis import given, settings
from hypothesis import strategies as st

from airflow_mpi_provider.job.stored.status import Cursor
from airflow_mpi_provider.runner.logs.lines import MAX_LINE_BYTES, LogLines, unix_time


def stamp(tenths):
    return f"2027-01-15T08:00:{tenths // 10:02}.{tenths % 10}00000000Z"


def line(tenths, text):
    return f"{stamp(tenths)} ".encode() + text + b"\n"


def texts(lines):
    return [each.text for each in lines]


@settings(derandomize=True, database=None, deadline=None, max_examples=400)
@given(
    st.lists(st.tuples(st.sampled_from([0, 0, 1, 4, 12]), st.booleans(), st.sampled_from("aé "))), st.data()
)
def test_each_line_once_over_any_chunks_breaks_and_handovers(entries, data):
    log, now = [], 0
    for step, late, text in entries[:30]:
        now += step
        # Standard error's lines may be stamped a little before their predecessors.
        log.append((now - (late and now % 10 > 0), text))
    reader, read = LogLines(), []
    for last in [False] * data.draw(st.integers(0, 5)) + [True]:
        if data.draw(st.booleans(), "another supervisor"):
            reader = LogLines(reader.cursor and Cursor.model_validate_json(reader.cursor.model_dump_json()))
        since = (reader.reopen() or "")[:19]
        stream = b"".join(line(at, text.encode()) for at, text in log if stamp(at) >= since)
        stream = stream if last else stream[: data.draw(st.integers(0, len(stream)))]
        size = data.draw(st.sampled_from([1, 7, 33, 4096]))
        for start in range(0, len(stream), size):
            read += reader.feed(stream[start : start + size])
        assert reader.gap is None
    assert [(each.timestamp, each.text) for each in read] == [(stamp(at).encode(), text) for at, text in log]
    read_at_once = LogLines().feed(b"".join(line(at, text.encode()) for at, text in log))
    positions = [each.position for each in read]
    assert positions == [each.position for each in read_at_once] == sorted(set(positions))


def test_lines_that_rotation_took_are_a_gap():
    reader = LogLines()
    reader.feed(line(1, b"one"))
    assert reader.reopen() == stamp(1)
    assert texts(reader.feed(line(90, b"nine") + line(91, b"ten"))) == ["nine", "ten"]
    assert reader.gap == (stamp(1), stamp(90))


def test_bytes_that_are_not_utf8_and_progress_bars_are_readable():
    stream = line(1, b"caf\xe9") + line(2, b"\r 10%\r 50%\r100%") + line(3, b"dos\r")
    assert texts(LogLines().feed(stream)) == ["caf\ufffd", "100%", "dos"]


def test_a_last_line_needs_no_newline():
    reader = LogLines()
    assert reader.feed(line(1, b"last words")[:-1]) == []
    assert (texts(reader.close()), reader.close()) == (["last words"], [])


def test_the_kubelets_error_is_not_output():
    assert LogLines().feed(b"unable to retrieve container logs for containerd://1\n") == []


def endless(piece, ending):
    reader = LogLines()
    tracemalloc.start()
    read = reader.feed(line(1, b"")[:-1])
    for _ in range(300):
        read += reader.feed(piece * (65536 // len(piece)))
    read += reader.feed(ending + b"\n" + line(2, b"next"))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2_000_000
    return texts(read)


def test_a_huge_line_is_cut_in_bounded_memory():
    assert endless(b"x", b"") == ["x" * MAX_LINE_BYTES + " [line cut]", "next"]


def test_an_endless_progress_bar_shows_its_last_state():
    assert endless(b"\r 50%", b"\r100%") == ["100%", "next"]


def test_timestamps_carry_their_zone():
    assert unix_time(stamp(15)) == unix_time(b"2027-01-15T09:00:01.500000000+01:00") == 1_800_000_001.5
