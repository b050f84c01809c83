"""The kernel hands Ctrl-C to any thread of a process, and Python acts on it only in the main one."""

import signal
import sys
import threading

import pytest

from skyiac.events import ignore
from skyiac.observe.follow import Followers
from tests.support import eventually


def test_following_ends_when_another_thread_gets_the_signal():
    def interrupt_this_thread():
        main = threading.main_thread().ident
        eventually(lambda: sys._current_frames()[main].f_code.co_name == "next_end", "the wait to begin")
        signal.pthread_kill(threading.get_ident(), signal.SIGINT)

    threading.Thread(target=interrupt_this_thread).start()
    with Followers(None, ignore) as followers, pytest.raises(KeyboardInterrupt):
        followers.next_end()
