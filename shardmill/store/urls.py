"""What a URL names: the URL without the credentials that change each time it is signed.

Stored originals and tombstones are found by these identities, so a rule that changes costs downloads.
An identity may still hold a secret, as in `/get?token=…`. Store only its hash, from `url_keys`.
"""

import functools
import hashlib
import re
from collections import Counter, defaultdict

import pyarrow as pa
import pyarrow.compute as pc

_EXPIRY = r"expires?(_at|_in)?|expiry|expiration|exp|valid_?until"
# The parameters that show a signing scheme, and all that belong to it. Each name is in lower case.
_SCHEMES = [
    # Version 4 of S3, Google Cloud Storage, Alibaba OSS and others.
    (
        [r"x-\w+-signature"],
        r"x-\w+-(algorithm|credential|date|expires|signedheaders|signature(-version)?|additional-headers"
        r"|(security|s3session)-token|content-sha256|checksum-mode|region-set|user-agent)|x-id|response-[\w-]+",
    ),
    # Their version 2, CloudFront and Cloud CDN.
    (
        ["signature", r"\w*access(key)?id|key-pair-id|keyname"],
        r"signature|\w*access(key)?id|key-pair-id|keyname|expires|policy|urlprefix|hash-algorithm"
        r"|(x-\w+-)?security-token|response-[\w-]+",
    ),
    # Azure SAS.
    (
        ["sig", "sv"],
        r"sig|s[vsrpeti]|srt|spr|sip|sdd|ses|sk(oid|tid|dutid|[tesv])|s(a|d?u)oid|scid|rsc[cdelt]",
    ),
    # Akamai.
    (["hdnts|hdnea|hdntl|__token__|__gda__"], "hdnts|hdnea|hdntl|__token__|__gda__"),
    # Tencent COS.
    (
        ["q-signature"],
        r"q-(signature|sign-algorithm|ak|(sign|key)-time|(header|url-param)-list)|x-cos-security-token",
    ),
    # OpenStack Swift.
    (["temp_url_sig"], r"temp_url_\w+"),
]
# A site's own credentials. These names are only a guess: such a token may also select the picture.
_LIKELY = [
    (["sig|signature|hmac", _EXPIRY], f"sig|signature|hmac|key_?id|kid|{_EXPIRY}"),
    (["api[_-]?key|password"], "api[_-]?key|password"),
]
# These may be all that names the image, so they count only beside an image's file name.
_TOKEN = r"sig|sign|signature|hmac|jwt|auth|auth_key|authorization|(access_|auth_)?token"
_LIKELY_BESIDE_A_NAME = [
    ([_TOKEN], f"{_TOKEN}|{_EXPIRY}"),
    (["md5", "expires"], "md5|expires"),  # nginx
    (["ex", "is", "hm"], "ex|is|hm"),  # Discord
    (["oh", "oe"], r"oh|oe|_nc_\w+"),  # Meta
]
_SHOWS_A_TOKEN = "|".join(shown[0] for shown, _ in _LIKELY + _LIKELY_BESIDE_A_NAME)
_SHOWS_A_SCHEME = "|".join([*(shown[0] for shown, _ in _SCHEMES), _SHOWS_A_TOKEN])
_USER_INFO = r"^([^/?#]*//)[^/?#]*@"
_MAY_BE_SIGNED = rf"(?i){_USER_INFO}|[?&]({_SHOWS_A_SCHEME})="
_IMAGE_NAME = re.compile(r"(?i)\.(jpe?g|jfif|png|gif|webp|avif|hei[cf]|bmp|tiff?|jp2|jxl)$")
_ROWS_AT_ONCE = 1 << 16


def identity(url: str, *, guess: bool = True) -> str:
    """The URL without its user, password and signature. Any other URL comes back as it is.

    Without `guess`, only the parameters of the known signing schemes are dropped.
    """
    url = re.sub(_USER_INFO, r"\1", url) if "@" in url else url
    rest, hash_mark, fragment = url.partition("#")
    start, _, query = rest.partition("?")
    parts = query.split("&")
    names = tuple(part.partition("=")[0] for part in parts)
    dropped = _signing_names(names, guess, is_named=False)
    if guess and (more := _signing_names(names, guess, is_named=True) - dropped):
        named = {name for name, part in zip(names, parts, strict=True) if _IMAGE_NAME.search(part)}
        # In `/get.jpg?token=cat.jpg` the token is the name.
        if (named or _IMAGE_NAME.search(start)) and not named & more:
            dropped |= more
    if not dropped:
        return url
    kept = "&".join(part for name, part in zip(names, parts, strict=True) if part and name not in dropped)
    return start + (kept and f"?{kept}") + hash_mark + fragment


@functools.lru_cache(1024)
def _signing_names(names: tuple[str, ...], guess: bool, *, is_named: bool) -> frozenset[str]:
    def matching(pattern: str) -> list[str]:
        return [name for name in names if re.fullmatch(pattern, name, re.IGNORECASE)]

    schemes = _SCHEMES + (_LIKELY if guess else []) + (_LIKELY_BESIDE_A_NAME if is_named else [])
    return frozenset(name for shown, own in schemes if all(map(matching, shown)) for name in matching(own))


def identities(urls: pa.Array | pa.ChunkedArray) -> pa.Array:
    """The identity of each URL of a list. URLs that only a guess would merge within the list stay apart."""
    urls = urls.combine_chunks() if isinstance(urls, pa.ChunkedArray) else urls
    chosen = pc.match_substring_regex(urls, _MAY_BE_SIGNED).fill_null(False)
    if not chosen.true_count:
        return urls
    signed = urls.filter(chosen).to_pylist()
    found = list(map(identity, signed))
    spellings = defaultdict(set)
    if repeated := {likely for likely, count in Counter(found).items() if count > 1}:
        for url, likely in zip(signed, found, strict=True):
            if likely in repeated:
                spellings[likely].add(identity(url, guess=False))
    if vague := {likely for likely, sure in spellings.items() if len(sure) > 1}:
        found = [
            identity(url, guess=False) if likely in vague else likely
            for url, likely in zip(signed, found, strict=True)
        ]
    return pc.replace_with_mask(urls, chosen, pa.array(found, urls.type))


def split_tokens(urls: pa.ChunkedArray) -> tuple[pa.Array, pa.Array]:
    """Each URL without a known provider's signature, and without its site's own token too, if it has one."""

    def stripped(texts: pa.Array, pattern: str, guess: bool) -> pa.Array:
        chosen = pc.match_substring_regex(texts, pattern)
        found = [identity(url, guess=guess) for url in texts.filter(chosen).to_pylist()]
        return pc.replace_with_mask(texts, chosen, pa.array(found, texts.type)) if found else texts

    whole = stripped(urls.combine_chunks(), _MAY_BE_SIGNED, guess=False)
    bare = stripped(whole, rf"(?i)[?&]({_SHOWS_A_TOKEN})=", guess=True)
    return whole, pc.if_else(pc.equal(whole, bare), None, bare)


def url_keys(urls: pa.Array | pa.ChunkedArray, resize: int | None = None) -> pa.Array:
    """A hash of each text and a `download.resize`. It is part of the stored format of originals."""
    suffix = f"\0{resize}".encode()
    encoded = urls.cast(pa.binary())
    slices = (encoded.slice(start, _ROWS_AT_ONCE).to_pylist() for start in range(0, len(urls), _ROWS_AT_ONCE))
    chunks = ([hashlib.blake2b(url + suffix, digest_size=16).hexdigest() for url in some] for some in slices)
    return pa.chunked_array([pa.array(keys) for keys in chunks], pa.string()).combine_chunks()
