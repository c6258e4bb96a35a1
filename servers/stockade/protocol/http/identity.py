"""From a bearer token to a user's name. The token goes no further."""

import asyncio
import hashlib
import json
import logging
import time
import urllib.request
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import jwt

from stockade_policy.loading.checks import SAFE_URL
from stockade_policy.model import MB, Group, Http, OAuth

KEY_CACHE_SECONDS = 600
CLOCK_SKEW_SECONDS = 30
RETRY_SECONDS = 10  # a stranger's tokens must not make us flood the issuer
_ALGORITHMS = ("RS256", "RS384", "RS512", "PS256", "PS384", "PS512", "ES256", "ES384", "ES512", "EdDSA")

_log = logging.getLogger(__name__)


def _fetch(url: str) -> Any:
    if not SAFE_URL.match(url):
        raise ValueError(f"{url} is not an https URL")
    with urllib.request.urlopen(url, timeout=5) as response:
        if not SAFE_URL.match(response.url):
            raise ValueError(f"{url} leads away from https")
        return json.loads(response.read(MB))


def _discover_jwks_uri(oauth: OAuth) -> str:
    issuer = urlsplit(oauth.issuer.rstrip("/"))
    metadata_urls = (
        f"{issuer.geturl()}/.well-known/openid-configuration",
        f"{issuer.scheme}://{issuer.netloc}/.well-known/oauth-authorization-server{issuer.path}",
    )
    for url in metadata_urls:
        with suppress(OSError, ValueError, KeyError):
            metadata = _fetch(url)
            if metadata["issuer"] == oauth.issuer and metadata["jwks_uri"]:
                jwks_uri: str = metadata["jwks_uri"]
                return jwks_uri
    raise ValueError("it publishes no metadata under its own name; set http.oauth.jwks_uri")


def _published_keys(oauth: OAuth) -> list[jwt.PyJWK]:
    jwks_uri = oauth.jwks_uri or _discover_jwks_uri(oauth)
    return list(jwt.PyJWKSet.from_dict(_fetch(jwks_uri)).keys)


def _verified_claims(token: str, keys: list[jwt.PyJWK], oauth: OAuth) -> dict[str, Any]:
    """Return the claims, or none if no key signed the token. Raise `PyJWTError` if it is invalid in another way."""
    for key in keys:
        with suppress(jwt.InvalidSignatureError, jwt.InvalidKeyError, TypeError):
            return jwt.decode(
                token,
                key.key,
                algorithms=_ALGORITHMS,
                options={"require": ["exp", "iss", "aud"]},
                audience=oauth.audience,
                issuer=oauth.issuer,
                leeway=CLOCK_SKEW_SECONDS,
            )
    return {}


class Person(NamedTuple):
    name: str
    claimed: frozenset[str] = frozenset()  # the groups that the token's claims put them in


def _is_member(claims: dict[str, Any], group: Group) -> bool:
    def values(name: str) -> list[object]:
        value = claims.get(name)
        if isinstance(value, str) and name in ("scope", "scp"):
            return [*value.split()]
        return value if isinstance(value, list) else [value]

    has_each = (any(value in wanted for value in values(name)) for name, wanted in group.claim.items())
    return bool(group.claim) and all(has_each)


class Identity:
    def __init__(self, http: Http) -> None:
        self._http = http
        self._hashes = {user.token_sha256: name for name, user in http.users.items() if user.token_sha256}
        self._keys: list[jwt.PyJWK] = []
        self._fetched_at = float("-inf")
        self._tried_at = float("-inf")
        self._fetching = asyncio.Lock()

    async def user_of(self, token: str) -> Person | None:
        if name := self._hashes.get(hashlib.sha256(token.encode()).hexdigest()):
            return Person(name)
        oauth = self._http.oauth
        if not oauth:
            return None
        try:
            key_id = jwt.get_unverified_header(token).get("kid")
            keys = await self._keys_for(oauth, key_id)
            claims = _verified_claims(token, keys, oauth)
        except jwt.PyJWTError as error:
            _log.info("A token was refused: %s", type(error).__name__)
            return None
        name = claims.get(oauth.claim)
        if not isinstance(name, str) or not name or not name.isprintable():
            return None
        # Whoever can choose their name at the issuer must not be able to become a user who has a static token.
        if name in self._hashes.values():
            return None
        return Person(name, frozenset(key for key, group in self._http.groups.items() if _is_member(claims, group)))

    def _cached_keys(self, key_id: object) -> list[jwt.PyJWK]:
        if time.monotonic() - self._fetched_at >= KEY_CACHE_SECONDS:
            return []
        return [key for key in self._keys if key_id in (None, key.key_id)]

    async def _keys_for(self, oauth: OAuth, key_id: object) -> list[jwt.PyJWK]:
        if keys := self._cached_keys(key_id):
            return keys
        async with self._fetching:
            if time.monotonic() - self._tried_at > RETRY_SECONDS:
                try:
                    self._keys = await asyncio.to_thread(_published_keys, oauth)
                    self._fetched_at = time.monotonic()
                except Exception as error:
                    _log.error("The keys of %s cannot be fetched: %s", oauth.issuer, error)
                self._tried_at = time.monotonic()
        return self._cached_keys(key_id)
