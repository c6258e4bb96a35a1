"""What passes between the monitor and a worker. A frame is a four-byte length and then MessagePack."""

import json
from contextvars import ContextVar
from typing import TypeVar

import msgspec
from msgspec import msgpack

HEADER = 4
T = TypeVar("T")
SURVEY = ContextVar("survey", default=b"")  # in a worker: the newest packed survey that the monitor has sent


class Order(msgspec.Struct, frozen=True, array_like=True):
    """One call, as the monitor sends it to a worker."""

    tool: str
    arguments: msgspec.Raw
    job: msgspec.Raw  # what the monitor found out for this call
    act: bool  # if false, the handler makes its checks but its change is not carried out
    room: int  # the most characters that the reply may have
    survey: bytes = b""  # packed, if it has changed since the worker's last call


def frame(value: object) -> bytes:
    body = msgpack.encode(value)
    return len(body).to_bytes(HEADER) + body


def pack(value: object) -> bytes:
    """Encode a value that holds file names as JSON. File names need not be UTF-8, but MessagePack's strings must."""
    return json.dumps(msgspec.to_builtins(value)).encode()


def unpack(data: bytes, kind: type[T]) -> T:
    return msgspec.convert(json.loads(data), kind)
