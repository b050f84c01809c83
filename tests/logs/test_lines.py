from hypothesis import given
from hypothesis import strategies as st

from skyiac.agent.logs.shipper import LONGEST_LINE_BYTES, cut


def texts(data, **how):
    lines, used = cut(data, **{"with_unfinished": False, "is_all": False, **how})
    return [line.text for line in lines], data[used:]


@given(st.lists(st.text("aé€😀", min_size=1)), st.integers(1, 9))
def test_however_the_output_arrives_the_lines_are_the_same(lines, step):
    whole, waiting, found = "\n".join(lines).encode(), b"", []
    for start in range(0, len(whole), step):
        more, waiting = texts(waiting + whole[start : start + step])
        found += more
    assert found + texts(waiting, is_all=True)[0] == lines


def test_no_character_is_cut_in_two():
    assert texts(b"caf\xc3", with_unfinished=True) == (["caf"], b"\xc3")
    assert texts(b"caf\xc3", is_all=True) == (["caf\ufffd"], b"")
    long = "€" * LONGEST_LINE_BYTES
    pieces, _ = texts(f"{long}\n".encode())
    assert "".join(pieces) == long and max(len(piece.encode()) for piece in pieces) <= LONGEST_LINE_BYTES


def test_a_progress_bar_is_its_last_state_and_blank_lines_go():
    assert texts(b"1%\r50%\r100%\r\n\n  \ndone\r\n") == (["100%", "done"], b"")
