"""A PMIx server for one host's tasks of a step. The layouts and numbers are those of the PMIx standard's ABI."""

from __future__ import annotations

import ctypes
import json
import os
import re
import shutil
import tempfile
from binascii import a2b_base64, b2a_base64
from collections import deque
from collections.abc import Callable
from ctypes import CFUNCTYPE, POINTER, byref, c_char, c_char_p, c_int, c_size_t, c_uint16, c_uint32, c_void_p
from functools import partial
from typing import Any

from rmgr.frontend.steps import frames
from rmgr.frontend.steps.loop import Loop, read

_BOOL, _STRING, _UINT16, _UINT32, _INFO, _DATA_ARRAY, _RANK = 1, 3, 13, 14, 24, 39, 40
_SUCCESS, _NOT_FOUND, _DONE_AT_ONCE = 0, -46, -157
# More than any version has.
_CALLBACKS = 64


class _Info(ctypes.Structure):
    # The value is a union of three words. Small numbers lie at its start on the machines that rmgr runs on.
    _fields_ = (
        ("key", c_char * 512),
        ("flags", c_uint32),
        ("_", c_uint32),
        ("type", c_uint16),
        ("value", c_size_t * 3),
    )


class _Array(ctypes.Structure):
    _fields_ = (("type", c_uint16), ("size", c_size_t), ("array", c_void_p))


class _Process(ctypes.Structure):
    _fields_ = (("namespace", c_char * 256), ("rank", c_uint32))


_Fenced = CFUNCTYPE(None, c_int, c_char_p, c_size_t, c_void_p, c_void_p, c_void_p)
_OnClient = CFUNCTYPE(c_int, POINTER(_Process), c_void_p, c_void_p, c_void_p)
_OnAbort = CFUNCTYPE(c_int, c_void_p, c_void_p, c_int, c_char_p, c_void_p, c_size_t, c_void_p, c_void_p)
_OnFence = CFUNCTYPE(c_int, c_void_p, c_size_t, c_void_p, c_size_t, c_void_p, c_size_t, c_void_p, c_void_p)
_OnModex = CFUNCTYPE(c_int, c_void_p, c_void_p, c_size_t, c_void_p, c_void_p)
Entry = tuple[str, int, Any]


class Server:
    def __init__(
        self,
        library: str,
        name: str,
        loop: Loop,
        plan: dict[str, Any],
        tell: Callable[[int, int, bytes], None],
    ) -> None:
        """Raises OSError."""
        self._tell = tell
        self.joined: set[int] = set()
        # What the library points into.
        self._kept: list[Any] = []
        self._fences: deque[tuple[int, int]] = deque()
        # The library calls on a thread of its own, and the loop does the rest.
        self._calls: deque[Callable[[], None]] = deque()
        woken, self._wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        loop.readers[woken] = partial(self._make_calls, woken)
        self._library = ctypes.CDLL(library, ctypes.RTLD_GLOBAL)
        self._directory = tempfile.mkdtemp(prefix="pmix-")
        for variable in [
            it for it in os.environ if it.startswith("PMIX_") and "PATH" not in it and "PREFIX" not in it
        ]:
            del os.environ[variable]
        os.environ.update(PMIX_MCA_gds="hash", PMIX_MCA_psec="native")
        self._start(name, plan)
        self.address = self._register(plan)

    def _infos(self, entries: list[Entry]) -> ctypes.Array[_Info]:
        infos = (_Info * len(entries))()
        for info, (key, kind, value) in zip(infos, entries, strict=True):
            if kind == _STRING:
                self._kept.append(ctypes.create_string_buffer(value.encode()))
            elif kind == _DATA_ARRAY:
                self._kept.append(_Array(_INFO, len(value), ctypes.addressof(self._infos(value))))
            info.key, info.type = f"pmix.{key}".encode(), kind
            info.value[0] = ctypes.addressof(self._kept[-1]) if kind in (_STRING, _DATA_ARRAY) else value
        self._kept.append(infos)
        return infos

    def _call(self, function: str, *arguments: object) -> None:
        if (status := getattr(self._library, f"PMIx_server_{function}")(*arguments)) not in (
            _SUCCESS,
            _DONE_AT_ONCE,
        ):
            raise OSError(f"PMIx_server_{function} has failed with {status}")

    def _start(self, name: str, plan: dict[str, Any]) -> None:
        callbacks = [
            _OnClient(self._on_connected),
            _OnClient(lambda *_: _DONE_AT_ONCE),
            _OnAbort(self._on_abort),
            _OnFence(self._on_fence),
            # Whatever another host's ranks have published has come with a fence.
            _OnModex(lambda *_: _NOT_FOUND),
        ]
        module = (c_void_p * _CALLBACKS)(*(ctypes.cast(it, c_void_p) for it in callbacks))
        self._kept += [callbacks, module]
        host = plan["hosts"][plan["hosts_of_ranks"][plan["ranks"][0]["rank"]]]
        settings = self._infos(
            [
                ("srv.nspace", _STRING, name),
                ("srv.rank", _RANK, 0),
                ("hname", _STRING, host),
                ("srvr.tmpdir", _STRING, self._directory),
            ]
        )
        self._call("init", module, settings, c_size_t(len(settings)))

    def _register(self, plan: dict[str, Any]) -> tuple[str, int]:
        """Returns the server's address."""
        namespace, own = f"rmgr.{plan['world']}", [task["rank"] for task in plan["ranks"]]
        job = self._infos(_describe(namespace, plan, own, self._directory))
        self._call("register_nspace", namespace.encode(), len(own), job, c_size_t(len(job)), None, None)
        for rank in own:
            process = _Process(namespace.encode(), rank)
            self._call("register_client", byref(process), os.geteuid(), os.getegid(), None, None, None)
        env = POINTER(c_char_p)()
        self._call("setup_fork", byref(process), byref(env))
        index = 0
        while entry := env[index]:
            if found := re.match(rb"PMIX_SERVER_URI.*;tcp4://([0-9.]+):([0-9]+)", entry):
                return found[1].decode(), int(found[2])
            index += 1
        raise OSError("its server listens on no TCP port")

    def _soon(self, call: Callable[[], None]) -> None:
        self._calls.append(call)
        os.write(self._wake, b".")

    def _make_calls(self, woken: int) -> None:
        read(woken)
        while self._calls:
            self._calls.popleft()()

    def _on_connected(self, process: Any, *_: object) -> int:
        self.joined.add(process.contents.rank)
        return _DONE_AT_ONCE

    def _on_abort(self, _process: int, _object: int, status: int, *_: object) -> int:
        self._soon(partial(self._tell, frames.ABORT, status % 256, b""))
        return _SUCCESS

    def _on_fence(self, *arguments: Any) -> int:
        data, size, fenced, context = arguments[4:]
        text = b2a_base64(ctypes.string_at(data, size) if size else b"", newline=False).decode()
        self._fences.append((fenced, context))
        self._soon(partial(self._tell, frames.BARRIER, 0, json.dumps(text).encode()))
        return _SUCCESS

    def release(self, by_host: list[str]) -> None:
        fenced, context = self._fences.popleft()
        self._kept.append(data := b"".join(map(a2b_base64, by_host)))
        _Fenced(fenced)(_SUCCESS, data or None, len(data), context, None, None)

    def close(self) -> None:
        shutil.rmtree(self._directory, ignore_errors=True)


def _describe(namespace: str, plan: dict[str, Any], own: list[int], directory: str) -> list[Entry]:
    by_host: list[list[int]] = [[] for _ in plan["hosts"]]
    ranks: list[Entry] = []
    for rank, host in enumerate(plan["hosts_of_ranks"]):
        place = len(by_host[host])
        by_host[host].append(rank)
        about: list[Entry] = [
            *((key, _RANK, rank) for key in ("rank", "grank", "apprank")),
            *((key, _UINT16, place) for key in ("lrank", "nrank")),
            ("appnum", _UINT32, 0),
            ("nodeid", _UINT32, host),
            ("hname", _STRING, plan["hosts"][host]),
        ]
        ranks.append(("pdata", _DATA_ARRAY, about))
    return [
        ("jobid", _STRING, namespace),
        *((key, _UINT32, plan["size"]) for key in ("univ.size", "job.size", "max.size", "app.size")),
        *((key, _UINT32, len(own)) for key in ("local.size", "node.size")),
        ("job.napps", _UINT32, 1),
        ("num.nodes", _UINT32, len(by_host)),
        ("nmap", _STRING, ",".join(plan["hosts"])),
        ("pmap", _STRING, ";".join(",".join(map(str, some)) for some in by_host)),
        ("lpeers", _STRING, ",".join(map(str, own))),
        ("lldr", _RANK, own[0]),
        *((key, _STRING, directory) for key in ("tmpdir", "nsdir")),
        ("tdir.rmclean", _BOOL, 1),
        *ranks,
    ]
