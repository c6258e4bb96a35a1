"""From a bearer token to a user's name. The token goes no further."""

import asyncio
import hashlib
import json
import logging
import time
import urllib.request
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

import jwt

from stockade_policy.loading.checks import SAFE_URL
from stockade_policy.model import MB, Http, OAuth

KEYS_SECONDS = 600
SKEW_SECONDS = 30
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


def _published_keys(oauth: OAuth) -> list[jwt.PyJWK]:
    issuer, address = urlsplit(oauth.issuer.rstrip("/")), oauth.jwks_uri
    places = [f"{issuer.geturl()}/.well-known/openid-configuration"]
    places += [f"{issuer.scheme}://{issuer.netloc}/.well-known/oauth-authorization-server{issuer.path}"]
    for place in places:
        with suppress(OSError, ValueError, KeyError):
            if not address and (metadata := _fetch(place))["issuer"] == oauth.issuer:
                address = metadata["jwks_uri"]
    if not address:
        raise ValueError("it publishes no metadata under its own name; set http.oauth.jwks_uri")
    return list(jwt.PyJWKSet.from_dict(_fetch(address)).keys)


class Identity:
    def __init__(self, http: Http) -> None:
        self._http = http
        self._hashes = {user.token_sha256: name for name, user in http.users.items() if user.token_sha256}
        self._keys: list[jwt.PyJWK] = []
        self._fetched = self._tried = float("-inf")
        self._fetching = asyncio.Lock()

    async def user_of(self, token: str) -> str | None:
        if name := self._hashes.get(hashlib.sha256(token.encode()).hexdigest()):
            return name
        if not (oauth := self._http.oauth):
            return None
        try:
            for key in await self._keys_for(oauth, jwt.get_unverified_header(token).get("kid")):
                with suppress(jwt.InvalidSignatureError, jwt.InvalidKeyError, TypeError):
                    required: Any = {"require": ["exp", "iss", "aud"]}
                    claims = jwt.decode(
                        token,
                        key.key,
                        _ALGORITHMS,
                        required,
                        audience=oauth.audience,
                        issuer=oauth.issuer,
                        leeway=SKEW_SECONDS,
                    )
                    name = claims.get(oauth.claim)
                    # Whoever can choose a name at the issuer must not become a user who has a token.
                    return (
                        name
                        if isinstance(name, str) and name.isprintable() and name not in self._hashes.values()
                        else None
                    )
        except jwt.PyJWTError as error:
            _log.info("A token was refused: %s", type(error).__name__)
        return None

    async def _keys_for(self, oauth: OAuth, key_id: object) -> list[jwt.PyJWK]:
        def known() -> list[jwt.PyJWK]:
            fresh = time.monotonic() - self._fetched < KEYS_SECONDS
            return [key for key in self._keys if fresh and key_id in (None, key.key_id)]

        if not known():
            async with self._fetching:
                if time.monotonic() - self._tried > RETRY_SECONDS:
                    try:
                        self._keys, self._fetched = await asyncio.to_thread(_published_keys, oauth), time.monotonic()
                    except Exception as error:
                        _log.error("The keys of %s cannot be fetched: %s", oauth.issuer, error)
                    self._tried = time.monotonic()
        return known()
