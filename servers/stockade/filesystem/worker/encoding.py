"""What a file's first bytes say it is: UTF-16 if they are its byte order mark, else UTF-8, or no text at all."""

import codecs
from collections.abc import Callable

from msgspec import Struct

from stockade.calls.text import one_line
from stockade.calls.tool import Failure

SNIFF_BYTES = 8000  # how far git looks for a NUL


class Encoding(Struct, frozen=True):
    name: str
    codec: str
    mark: bytes  # the byte order mark, which stands before the text
    unit: int  # bytes in a line feed
    decoder: Callable[[bytes, str, bool], tuple[str, int]]

    def decode(self, data: bytes, *, final: bool = True) -> str:
        """Decode the data. Unless `final`, it may end in the middle of a character."""
        return self.decoder(data, "replace", final)[0]

    def units(self, data: bytes) -> str:
        """Decode the data without loss, for finding line feeds.

        `length` then gives the bytes of any part of the result.
        """
        if self.unit == 1:
            return data.decode("latin-1")
        return data[: self.align(len(data))].decode(self.codec, "surrogatepass")

    def length(self, units: str) -> int:
        return len(units) if self.unit == 1 else len(units.encode(self.codec, "surrogatepass"))

    def align(self, position: int) -> int:
        """Round a position down to the start of a code unit."""
        return position - position % self.unit


UTF8 = Encoding("UTF-8", "utf-8", b"", 1, codecs.utf_8_decode)
_MARKED = {
    codecs.BOM_UTF16_LE: Encoding("UTF-16", "utf-16-le", codecs.BOM_UTF16_LE, 2, codecs.utf_16_le_decode),
    codecs.BOM_UTF16_BE: Encoding("UTF-16", "utf-16-be", codecs.BOM_UTF16_BE, 2, codecs.utf_16_be_decode),
}


class Binary(Failure):
    pass


def encoding_of(path: str, start: bytes) -> Encoding:
    if encoding := _MARKED.get(start[:2]):
        if "\0" not in encoding.units(start[:SNIFF_BYTES]):  # the mark of UTF-32 goes on with a NUL
            return encoding
    elif start.find(b"\0", 0, SNIFF_BYTES) < 0:
        return UTF8
    if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        raise Binary(f"{one_line(path)} is UTF-32 text. Convert it to UTF-8 first.")
    raise Binary(f"{one_line(path)} is a binary file, not text. For an image or a sound, use read_media_file.")
