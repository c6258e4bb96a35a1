"""Where a yes holds: under the policy as it applies to one user, with its variables expanded and its groups."""

import hashlib
from functools import lru_cache

from msgspec.structs import replace

from stockade_policy.model import Audit
from stockade_policy.policy import Policy


def scope(policy: Policy) -> bytes:
    """The same after a restart, and for replicas, which may each have their own address and log."""
    http = replace(policy.document.http, state=None, tls=None, hosts=(), origins=())
    document = replace(policy.document, http=http, audit=Audit(), extends=())
    real_folders = [files.grants for files in (policy.files, *policy.server_files.values())]
    applied = ascii((document, real_folders, policy.groups))
    return _stretched(hashlib.sha256(applied.encode()).digest(), ascii((policy.digest, policy.user)).encode())


@lru_cache(maxsize=2048)
def _stretched(digest: bytes, salt: bytes) -> bytes:
    """A policy holds passwords. Whoever reads the replicas' database must get no quick test for a guess."""
    return hashlib.scrypt(digest, salt=salt, n=1 << 14, r=8, p=1, dklen=32)
