"""Runs on a node of `timedcloud`, where the watchdog deletes the machine through it."""

from urllib.request import ProxyHandler, Request, build_opener


class Platform:
    notice_seconds = 0

    def __init__(self, config):
        self.is_ending = False

    def is_preempted(self):
        return False

    def put(self, name, file):
        """The cloud has nowhere to keep an outcome."""

    def end(self, event):
        with open("/etc/toycloud-url") as file:
            build_opener(ProxyHandler({})).open(Request(file.read(), method="DELETE"), timeout=20).close()
        self.is_ending = True
