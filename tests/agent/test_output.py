"""Masking, the log files and the rank prefixes, under every way of cutting a stream."""

import base64
import json
import re
import subprocess
import tempfile
from urllib.parse import urlencode

from hypothesis import given
from hypothesis import strategies as st

from skyiac.agent.logs import joblog
from skyiac.agent.node.waiting import backoff
from skyiac.agent.run.masking import Masker
from skyiac.views.live import _PrefixedLines


def pieces_of(alphabet):
    return st.lists(st.text(alphabet, min_size=1, max_size=6).map(str.encode), max_size=20)


@given(st.lists(st.text("abc", min_size=1, max_size=5), max_size=3), pieces_of("abc "))
def test_masking_does_not_depend_on_where_the_stream_is_cut(secrets, pieces):
    masker = Masker(secrets)
    masked = b"".join(map(masker.feed, pieces)) + masker.finish()
    longest_first = "|".join(sorted(secrets, key=len, reverse=True)) or "never"
    assert masked == re.sub(longest_first.encode(), b"***", b"".join(pieces))


def test_disguises_are_masked_and_other_output_is_not_held_back():
    masker = Masker(["first line\nsecond line", "hunter2!"])
    text = b"second line, " + base64.b64encode(b"hunter2!") + b", " + base64.b64encode(b"hunter2!\n") + b" 50%"
    assert masker.feed(text) == b"***, ***, *** 50%"


def test_a_secret_is_masked_where_bash_quotes_or_splits_it():
    for secret in ('{"id": 1, "key": "marker123456"}', "marker$$w0rd!`x"):
        script = 'declare -p S; printf "%q\\n" "$S"; set -x; : $S'
        said = subprocess.check_output(["bash", "-c", script], env={"S": secret}, stderr=subprocess.STDOUT)
        assert said.count(b"marker") == 3 and b"marker" not in Masker([secret]).feed(said)


def test_a_secret_is_masked_where_a_program_escapes_it():
    secret = 'it\'s/a "key"\\n+é'
    trace = subprocess.run(
        ["bash", "-xc", ': "$S"'], env={"S": secret, "LANG": "C.UTF-8"}, capture_output=True, check=True
    )
    for printed in (repr({"S": secret}), json.dumps([secret]), urlencode({"s": secret}), trace.stderr.decode()):
        shown = Masker([secret]).feed(f"{printed}\n".encode())
        assert b"***" in shown and b"key" not in shown


@given(
    st.lists(st.tuples(st.integers(0, 2), st.text("ab\n", min_size=1).map(str.encode))),
    st.integers(0, 9),
    st.sampled_from([None, 1]),
)
def test_a_log_reads_back_in_order_from_any_offset_and_from_its_tail(writes, lines, rank):
    with tempfile.TemporaryDirectory() as folder:
        for writer, data in writes:  # a new writer each time, as after a restart
            joblog.LogWriter(folder, "run", writer).append(data)
        end = joblog.end_offset(folder)

        def read(offset, skip=0):
            return b"".join(chunk.data for chunk in joblog.read(folder, offset, end, rank, skip))

        whole, seen = b"".join(data for writer, data in writes if rank in (None, writer)), b""
        assert read(0) == whole
        for chunk in joblog.read(folder, 0, end, rank):
            seen += chunk.data
            assert seen + read(chunk.offset) == whole
        assert read(*joblog.tail(folder, lines, rank)) == b"".join(
            whole.splitlines(keepends=True)[-lines:] if lines else []
        )


def test_bytes_that_a_crash_left_unindexed_are_written_again(tmp_path):
    joblog.LogWriter(tmp_path, "run", 1).append(b"one ")
    with (tmp_path / "run-1.log").open("ab") as stream:
        stream.write(b"tw")
    writer = joblog.LogWriter(tmp_path, "run", 1)
    assert writer.size == 4
    writer.append(b"two")
    assert b"".join(chunk.data for chunk in joblog.read(tmp_path, 0, joblog.end_offset(tmp_path))) == b"one two"


@given(pieces_of("a\r\n"))
def test_every_line_gets_one_prefix(pieces):
    lines = _PrefixedLines(b"> ")
    printed = b"".join(map(lines.feed, pieces)) + lines.finish()
    expected = b"".join(b"> " + line for line in b"".join(pieces).splitlines(keepends=True))
    assert printed == expected + (b"\n" if expected.endswith(b"a") else b"")


def test_polling_backs_off_with_jitter_from_a_tenth_of_a_second_to_one():
    delays = [delay for delay, _ in zip(backoff(), range(50), strict=False)]
    assert 0.1 <= delays[0] <= 0.15 and all(0.5 <= delay <= 1 for delay in delays[10:])
    assert len(set(delays)) == 50
