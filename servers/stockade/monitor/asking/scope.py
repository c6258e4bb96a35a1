"""Where a yes holds: under the policy as it applies to one user, with its variables expanded and its groups."""

import hashlib
import os
from functools import lru_cache

from msgspec.structs import replace

from stockade_policy.model import Audit
from stockade_policy.policy import Policy


def scope(policy: Policy) -> bytes:
    """The same after a restart, and for replicas, which may each have their own address and log."""
    http = replace(policy.document.http, state=None, tls=None, hosts=(), origins=())
    document = replace(policy.document, http=http, audit=Audit(), extends=())
    real_folders = [files.grants for files in (policy.files, *policy.server_files.values())]
    applied = ascii((document, real_folders, policy.groups, _from_environment(policy)))
    return _stretched(hashlib.sha256(applied.encode()).digest(), ascii((policy.digest, policy.user)).encode())


def _from_environment(policy: Policy) -> list[tuple[str, str]]:
    """What chooses a database or a login without being expanded in the policy, such as PGHOST or a `token_env`."""
    tokens = {rule.token_env for rule in policy.git.remotes}
    has_database = policy.document.postgres is not None
    names = (name for name in os.environ if name in tokens or (has_database and name.startswith("PG")))
    return [(name, os.environ[name]) for name in sorted(names)]


@lru_cache(maxsize=2048)
def _stretched(digest: bytes, salt: bytes) -> bytes:
    """A policy holds passwords. Whoever reads the replicas' database must get no quick test for a guess."""
    return hashlib.scrypt(digest, salt=salt, n=1 << 14, r=8, p=1, dklen=32)
