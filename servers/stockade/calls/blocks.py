"""The content blocks of a third party's reply, as the protocol has them."""

from typing import Any

Block = dict[str, Any]


def text_block(text: str) -> Block:
    return {"type": "text", "text": text}


def is_binary(block: Block) -> bool:
    return "data" in block or "blob" in block.get("resource", ())


def without_data(block: Block) -> Block:
    """Return the block without its binary data. The rest counts as text in the size of a reply."""
    if "resource" in block:
        return block | {"resource": block["resource"] | {"blob": ""}}
    return block | {"data": ""} if "data" in block else block
