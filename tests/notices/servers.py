"""A real SMTP server and a webhook, on loopback."""

import email
import email.policy
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from aiosmtpd.controller import Controller

from tests.e2e.lab import eventually, free_port_pair


class MailServer:
    """It has its port from the start, and refuses connections until it is started."""

    def __init__(self):
        self.port = free_port_pair()
        self.toml = f'[mail]\nurl = "smtp://127.0.0.1:{self.port}"\ndomain = "example.org"\n'
        self.messages = []
        # The reply to each of these recipients.
        self.refusals = {}
        self._controller = None

    def start(self, **options):
        self._controller = Controller(self, "127.0.0.1", self.port, ready_timeout=40, **options)
        self._controller.start()
        return self

    def stop(self):
        if self._controller:
            self._controller.stop()
            self._controller = None

    async def handle_RCPT(self, server, session, envelope, address, options):
        if address not in self.refusals:
            envelope.rcpt_tos.append(address)
        return self.refusals.get(address, "250 OK")

    async def handle_DATA(self, server, session, envelope):
        message = email.message_from_bytes(envelope.content, policy=email.policy.default)
        message.recipients, message.text = envelope.rcpt_tos, message.get_content().replace("\r\n", "\n")
        self.messages.append(message)
        return "250 OK"

    def to(self, address):
        return [message for message in self.messages if address in message.recipients]

    def wait(self, address, words=""):
        """The first message to that address that has those words in its text."""
        return eventually(
            lambda: [message for message in self.to(address) if words in message.text],
            lambda: (address, words, [(message.recipients, message.text) for message in self.messages]),
        )[0]


class Webhook(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.address = f"127.0.0.1:{self.server_port}"
        self.status, self.posts = 200, []
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def at(self, path):
        return [document for where, document in self.posts if where == path]

    def stop(self):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        document, status = (
            json.loads(self.rfile.read(int(self.headers["Content-Length"]))),
            self.server.status,
        )
        if status == 200:
            self.server.posts.append((self.path, document))
        self.send_response(status)
        self.send_header("Location", "/elsewhere")
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass
