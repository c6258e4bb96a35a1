"""A server with its policy check off, so that the sandbox can be tried alone. No `stockade` command starts it."""

import sys

from msgspec.structs import replace

from stockade.postgres import plan
from stockade.protocol.start import serve
from stockade.registry import assemble, installation, turned_on
from stockade_policy.files import Files, Grant
from stockade_policy.loading.load import load
from stockade_policy.model import Tools
from stockade_policy.policy import Policy


def allow_everything(policy: Policy) -> Policy:
    files = Files((Grant("/", write=True),), home=policy.files.home)
    return replace(
        policy,
        files=files,
        document=replace(policy.document, tools=Tools(mode=policy.document.tools.mode)),
        checked=False,
    )


if __name__ == "__main__":
    plan.WORKER = "stockade.attacks.worker.postgres"
    loaded = load(sys.argv[1], installation())
    serve("serve", lambda: assemble(loaded, turned_on(loaded), allow_everything(loaded)))
