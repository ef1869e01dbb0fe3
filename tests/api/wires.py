"""Bare connections to a lab's master, by each of the ways in."""

import contextlib
import http.client
import json
import socket

from tests.e2e.lab import PATIENCE_SECONDS

WAYS = ("socket", "tcp", "relay")
CONFIG = "[hosts.a]\nadmin_host = true\n"


class Wires(contextlib.ExitStack):
    """All are the test's own user's."""

    def __init__(self, lab, way, user):
        super().__init__()
        self._lab, self._way = lab, way
        self.token = lab.token(user, "admin") if way == "tcp" else None
        self.options = {
            "token": self.token,
            "directory": lab.agents["a"].directory if way == "relay" else None,
        }

    def open(self):
        link = self.enter_context(socket.socket(socket.AF_INET if self.token else socket.AF_UNIX))
        directory = self.options["directory"] or self._lab.master.directory
        link.connect(("127.0.0.1", self._lab.port) if self.token else str(directory / "rmgr.sock"))
        link.settimeout(PATIENCE_SECONDS)
        return link

    def send(self, method, path, body=None, link=None, length=None):
        link, data = link or self.open(), json.dumps(body) if body is not None else ""
        head = [f"{method} {path} HTTP/1.1", "Host: rmgr", f"Content-Length: {length or len(data)}"]
        head += [f"Authorization: Bearer {self.token}"] if self.token else []
        # It may have been refused already.
        with contextlib.suppress(ConnectionError):
            link.sendall("\r\n".join([*head, "", data]).encode())
        return link

    def api(self, method, path, body=None):
        return self._lab.api(method, path, body, **self.options)


def reply(link):
    response = http.client.HTTPResponse(link)
    response.begin()
    return response.status, response.headers, json.loads(response.read())
