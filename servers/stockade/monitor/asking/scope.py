"""Where a yes holds: under the policy as it applies to one user, with its variables expanded and its groups."""

import hashlib
import os
from functools import lru_cache

from msgspec.structs import replace

from stockade_policy.model import Audit
from stockade_policy.policy import Policy


def scope(policy: Policy) -> bytes:
    """Return a digest of the policy as applied, to which each yes is bound.

    The digest is the same after a restart, and among replicas, which may each have their own address and log.
    """
    http = replace(policy.document.http, state=None, tls=None, hosts=(), origins=())
    document = replace(policy.document, http=http, audit=Audit(), extends=())
    real_folders = [files.grants for files in (policy.files, *policy.server_files.values())]
    applied = ascii((document, real_folders, policy.groups, _from_environment(policy)))
    return _stretched(hashlib.sha256(applied.encode()).digest(), ascii((policy.digest, policy.user)).encode())


def _from_environment(policy: Policy) -> list[tuple[str, str]]:
    """Return the variables that choose a database or a login but are not expanded in the policy, such as PGHOST."""
    tokens = {rule.token_env for rule in policy.git.remotes}
    has_database = policy.document.postgres is not None
    names = (name for name in os.environ if name in tokens or (has_database and name.startswith("PG")))
    return [(name, os.environ[name]) for name in sorted(names)]


@lru_cache(maxsize=2048)
def _stretched(digest: bytes, salt: bytes) -> bytes:
    """Hash slowly: a policy holds passwords, and whoever reads the replicas' database must not test guesses quickly."""
    return hashlib.scrypt(digest, salt=salt, n=1 << 14, r=8, p=1, dklen=32)
