"""What passes between the monitor and a worker. A frame is a four-byte length and then MessagePack."""

import json
from contextvars import ContextVar
from typing import TypeVar

import msgspec
from msgspec import msgpack

HEADER = 4
T = TypeVar("T")
SURVEY = ContextVar("survey", default=b"")  # in a worker: the newest that an order has brought


class Order(msgspec.Struct, frozen=True):
    """One call, as the monitor sends it to a worker."""

    tool: str
    arguments: msgspec.Raw
    job: msgspec.Raw  # what the monitor found out for this call
    act: bool
    room: int  # for the reply, in characters
    survey: bytes = b""  # packed, if it has changed since the worker's last call


def frame(value: object) -> bytes:
    body = msgpack.encode(value)
    return len(body).to_bytes(HEADER) + body


def pack(value: object) -> bytes:
    """For values that hold file names. These need not be UTF-8, which MessagePack's strings must."""
    return json.dumps(msgspec.to_builtins(value)).encode()


def unpack(data: bytes, kind: type[T]) -> T:
    return msgspec.convert(json.loads(data), kind)
