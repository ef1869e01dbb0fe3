"""Coverage-guided fuzzing of what parses outside input: each may refuse it, and none may fail otherwise."""

import contextlib
import sys

import atheris

with atheris.instrument_imports(include=["rmgr"]):
    import msgspec

    from rmgr.core.cluster import Cluster
    from rmgr.core.ops import submission
    from rmgr.core.ops.access import Caller
    from rmgr.core.state.config import CompiledConfig
    from rmgr.model.clock import Now
    from rmgr.model.conditions import parse_condition
    from rmgr.model.config import vocabulary
    from rmgr.model.configfile import parse_config
    from rmgr.model.errors import Refusal
    from rmgr.model.hostnames import Selector
    from rmgr.model.ranges import ArrayIndices
    from rmgr.model.requests import JobRequest
    from rmgr.model.textfile import decode_text
    from rmgr.policy.checks import check_config
    from rmgr.policy.expression import compile_expression
    from rmgr.policy.windows import parse_window
    from rmgr.wire import messages
    from rmgr.wire.datagrams import Dropped, Signer, unseal
    from rmgr.wire.framing import FrameReader, MalformedFrame, OversizedFrame, frames
    from rmgr.wire.jointoken import decode_join_token

CONFIG = parse_config("")
KINDS, PLAN, NOW = vocabulary(CONFIG), CompiledConfig(CONFIG), Now(0.0, 1.7e9)
FROM_AGENT = msgspec.msgpack.Decoder(messages.FromAgent)


def frame(data):
    reader = FrameReader(FROM_AGENT)
    reader.feed(data)
    with contextlib.suppress(MalformedFrame, OversizedFrame):
        while reader.next():
            pass


def datagram(data):
    signer = Signer(1, b"key")
    signed = (1).to_bytes(8) * 2 + data
    with contextlib.suppress(Dropped):
        unseal(signed + signer.mac(signed), {1: signer})


def request(data):
    try:
        body = msgspec.json.decode(data, type=JobRequest)
    except (msgspec.DecodeError, ValueError, RecursionError):
        return
    cluster = Cluster(PLAN, NOW)
    cluster.apply(NOW, submission.submit, Caller("ada", "user"), body)
    cluster.settle(NOW)


def text(parse):
    return lambda data: parse(data.decode(errors="replace"))


# Each with an input to start from.
TARGETS = [
    (frame, frames([messages.Report("1", 1, "running"), messages.Vector(1, 0.0, {"ut": 0.5})])),
    (datagram, msgspec.msgpack.encode(messages.Vector(1, 0.0, {"ut": 0.5}))),
    (
        request,
        b'{"command":["a"],"array":"1-9:2%3","slots":2,"pe":"m*","stdout":"%j","begin":"2030-01-01T00:00:00Z"}',
    ),
    (
        lambda data: check_config(parse_config(decode_text(data, "it"))),
        b'[groups]\ng="n[1-3]"\n[hosts."@g"]\nstop={it="30s"}\n[queues.q]\nmax={mem="1G"}\nrun_window="Mon 9-17"',
    ),
    (
        text(lambda source: compile_expression(source, KINDS).evaluate({"mem": 1.0}, {})),
        b'mem/2 < 1G && !(os == "a")',
    ),
    (text(parse_window), b"Mon-Fri 19:00-07:00, Sat-Sun"),
    (text(parse_condition), b"done(1[*]) && !(failed(a) || ended(2.3))"),
    (text(ArrayIndices), b"1-100:2,200%10"),
    (text(lambda source: Selector(source, {"g": "a"})), b"n[01-16,20],@g,x*"),
    (text(decode_join_token), b"rmgr-join-k5GjYTox"),
]


def try_one(data):
    if data:
        with contextlib.suppress(Refusal):
            TARGETS[data[0] % len(TARGETS)][0](data[1:])


if __name__ == "__main__":
    for number, (_, sample) in enumerate(TARGETS):
        with open(f"{sys.argv[1]}/sample{number}", "wb") as file:
            file.write(bytes([number]) + sample)
    atheris.Setup(sys.argv, try_one)
    atheris.Fuzz()
