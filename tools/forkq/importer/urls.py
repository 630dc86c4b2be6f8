"""Pull requests and commits, fetched by their URL."""

import re

from forkq.base import limits
from forkq.base.errors import ForkqError, redact

_CHANGE = re.compile(
    r"(?P<repository>.*?)/(?:(?:pulls?/\d+/)?(?:commits?|changes)/(?P<commit>[0-9a-f]{7,64})"
    r"|(?P<request>(?:pulls?|merge_requests)/\d+)(?:/(?:files|commits|changes|diffs))?)/?"
)


def fetch_change(url: str) -> bytes:
    """The mailbox of the pull request or commit whose web page is *url*; for any other URL, that file."""
    from forkq.upstream.client import Client, NotFound

    if not url.startswith(("http://", "https://")):
        raise ForkqError(f"{redact(url)} is not an http or https URL", "Download it, and import the file.")
    page, mark, query = url.partition("#")[0].partition("?")
    if match := _CHANGE.fullmatch(page):
        page = f"{match['repository']}/{match['request'] or 'commit/' + match['commit']}.patch"
    try:
        return Client().read(page + mark + query, limits.PATCH_BYTES).content
    except NotFound as error:
        hint = "Check the address. For a private repository, download the patch and import the file."
        raise ForkqError(error.message, hint) from None
