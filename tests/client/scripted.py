"""A server that answers as a test tells it to, for faults and timings that real daemons rarely show."""

import json
import socket
import socketserver
import threading
from contextlib import suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler
from urllib.parse import parse_qsl, urlsplit

import msgspec

from rmgr.model import views
from rmgr.model.errors import STATUS_BY_CODE
from rmgr.system.sockets import ShortPath

NOW = "2027-01-31T12:00:00Z"
# As an answer: close the connection without a reply.
DROP = object()


@dataclass
class Seen:
    method: str
    path: str
    query: dict
    headers: dict
    body: object


@dataclass
class Raw:
    """An answer's exact bytes, after which the connection closes."""

    data: bytes


def raw(body, headers="", status=200):
    head = f"HTTP/1.1 {status} X\r\nConnection: close\r\nContent-Length: {len(body)}\r\n{headers}\r\n"
    return Raw(head.encode() + body)


def problem(code, detail="refused"):
    return raw(json.dumps({"code": code, "detail": detail}).encode(), status=STATUS_BY_CODE[code])


def page(items, cursor=None):
    return {"items": items, "next": cursor, "event_id": "1-1"}


def log(data, offset, size, finished=False):
    return raw(
        data, f"Rmgr-Offset: {offset}\r\nRmgr-Size: {size}\r\nRmgr-Finished: {str(finished).lower()}\r\n"
    )


def event_stream(*ids, whole=True):
    events = [view(views.Event, id=each, type="job.done", subject="1") for each in ids]
    texts = [
        ": alive\n\n",
        *(f"id: {x['id']}\nevent: {x['type']}\ndata: {json.dumps(x)}\n\n" for x in events),
    ]
    chunks = "".join(f"{len(text):x}\r\n{text}\r\n" for text in texts)
    ending = "0\r\n\r\n" if whole else "20\r\nid: cut"
    return Raw(f"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n{chunks}{ending}".encode())


def view(kind, **fields):
    """The JSON of one of the API's objects, blank but for these fields, and checked against its type."""
    document = _blank(msgspec.inspect.type_info(kind)) | fields
    assert document.keys() == set(kind.__struct_fields__)
    msgspec.json.decode(json.dumps(document), type=kind)
    return document


def _blank(info):
    if isinstance(info, msgspec.inspect.Metadata):
        return _blank(info.type)
    name = type(info).__name__
    if name == "StructType":
        return {field.name: _blank(field.type) for field in info.fields}
    if name == "UnionType":
        return None if info.includes_none else _blank(info.types[0])
    if name == "LiteralType":
        return info.values[0]
    return {
        "StrType": "",
        "BytesType": "",
        "BoolType": False,
        "ListType": [],
        "DictType": {},
        "DateTimeType": NOW,
    }.get(name, 0)


def reason(code, text):
    return view(views.Reason, code=code, text=text)


def job(id="1", state="pending", **fields):
    finished = state in ("done", "failed", "cancelled")
    usual = {"name": "train", "user": "ada", "queue": "normal", "finished": finished, "attempt": 1}
    usual |= {"started_at": None if state == "pending" else NOW, "exit_code": 0 if state == "done" else None}
    return view(views.Job, id=id, state=state, **usual | fields)


def host(name="a", status="ok", **fields):
    return view(views.Host, name=name, status=status, **fields)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def answer(self):
        url, body = urlsplit(self.path), self.rfile.read(int(self.headers.get("Content-Length", 0)))
        seen = Seen(
            self.command, url.path, dict(parse_qsl(url.query)), dict(self.headers), body and json.loads(body)
        )
        answer = self.server.script.take(seen)
        if answer is DROP or isinstance(answer, Raw):
            self.close_connection = True
            self.wfile.write(b"" if answer is DROP else answer.data)
        else:
            body = json.dumps(answer).encode()
            self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = answer


class _Server(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 64

    def verify_request(self, request, address):
        self.script.connections.append(request)
        return True

    def handle_error(self, request, address):
        pass


class _LocalServer(_Server):
    address_family = socket.AF_UNIX


class Scripted:
    """Listens on the socket in `directory`, or else on a loopback port."""

    def __init__(self, directory=None, tls=None):
        self.seen, self.connections, self._answers = [], [], {}
        self._changed = threading.Condition()
        self._stopped = False
        if directory:
            directory.mkdir(parents=True, exist_ok=True)
            self.directory = str(directory)
            with ShortPath(self.directory) as path:
                self._server = _LocalServer(path, _Handler)
        else:
            self._server = _Server(("127.0.0.1", 0), _Handler)
            self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self._server.server_address[1]}"
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self._server.script = self
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def on(self, route, *answers):
        """Answers are given in turn, and the last is repeated. One that is callable gets the request."""
        self._answers[route] = list(answers)

    def take(self, seen):
        route = f"{seen.method} {seen.path}"
        with self._changed:
            self.seen.append(seen)
            self._changed.notify_all()
            answers = self._answers.get(route, [problem("not_found", f"no {route}")])
            answer = answers.pop(0) if len(answers) > 1 else answers[0]
        return answer(seen) if callable(answer) else answer

    def requests(self, route):
        return [seen for seen in self.seen if f"{seen.method} {seen.path}" == route]

    def await_request(self, route, count=1):
        with self._changed:
            self._changed.wait_for(lambda: self._stopped or len(self.requests(route)) >= count, 30)
        return self.requests(route)[count - 1]

    def after(self, route, answer, count=1):
        """An answer that is held until that other request has come."""
        return lambda _: self.await_request(route, count) and answer

    def stop(self):
        """Like a killed daemon, it leaves its socket's file behind."""
        with self._changed:
            if self._stopped:
                return
            self._stopped = True
            self._changed.notify_all()
        self._server.shutdown()
        self._server.server_close()
        for connection in self.connections:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
