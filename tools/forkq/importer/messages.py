"""Mailboxes and ``git log -p``: splitting them into commits, and reading author and message."""

import email
import email.policy
import re
import textwrap
from dataclasses import replace
from datetime import datetime
from email.errors import MessageError
from email.header import decode_header, make_header

from forkq.base.text import decode, encode
from forkq.patch.header import Header

_MAIL = re.compile(r"^From (?:[0-9a-f]{40,64} |\S+ +\w{3} \w{3} [ \d]\d \d\d:).*\n(?=[\w-]+: )", re.MULTILINE)
_COMMIT = re.compile(r"^commit [0-9a-f]{7,64}\b.*\n(?=(?:Merge|Author):)", re.MULTILINE)
_DIFFSTAT = re.compile(r"^ \S.*\| +(\d+ ?[-+]*|Bin.*)$|^ \d+ files? changed.*|^ (create|delete) mode .*", re.MULTILINE)
_NOISE = re.compile(
    r"^(diff -.*|Index: .*|={20,}|Only in .*|index [0-9a-f]+\.\..*|(\S*[$#%]|PS .*>) (git|diff|cat) .*)$", re.MULTILINE
)


def split_messages(text: str, notes: list[str]) -> list[str]:
    """One text for each commit, oldest first."""
    for separator in (_MAIL, _COMMIT):
        starts = [match.start() for match in separator.finditer(text)]
        if starts and not re.search(r"^@@ ", text[: starts[0]], re.MULTILINE):
            parts = [text[start:end] for start, end in zip(starts, [*starts[1:], len(text)], strict=True)]
            return [_decoded_mail(part, notes) for part in parts] if separator is _MAIL else _oldest_first(parts, notes)
    return [_decoded_mail(text, notes)]


def _oldest_first(commits: list[str], notes: list[str]) -> list[str]:
    try:
        stamps = [re.findall(r"^Date: +(.*)", commit, re.MULTILINE)[0] for commit in (commits[0], commits[-1])]
        first, last = (datetime.strptime(stamp, "%a %b %d %H:%M:%S %Y %z") for stamp in stamps)
        ascending = first < last
    except (IndexError, ValueError):
        ascending = False
    if len(commits) > 1 and not ascending:
        notes.append("took the commits of `git log` from last to first")
        return commits[::-1]
    return commits


def _decoded_mail(text: str, notes: list[str]) -> str:
    """A mail with its transfer encoding undone and its text parts joined."""
    head = text.partition("\n\n")[0]
    if not re.search(r"^Content-(Transfer-Encoding: *(quoted-printable|base64)|Type: *multipart)", head, re.I | re.M):
        return text
    message = email.message_from_bytes(encode(text), policy=email.policy.compat32)
    parts = (part.get_payload(decode=True) for part in message.walk() if part.get_content_type() != "text/html")
    notes.append("decoded the mail's transfer encoding")
    return head + "\n\n" + "\n".join(decode(part) for part in parts if isinstance(part, bytes))


def read_header(preamble: str) -> Header:
    """Author and message from whatever stands above a diff."""
    preamble = _NOISE.sub("", _DIFFSTAT.sub("", preamble)).strip("\n")
    head, _, body = preamble.partition("\n\n")
    fields = dict(re.findall(r"^([\w-]+): *(.*)", re.sub(r"\n[ \t]+", " ", head), re.MULTILINE))
    body = re.split(r"^--- ?$", body, maxsplit=1, flags=re.MULTILINE)[0]
    if _COMMIT.match(preamble):
        return Header.from_message(textwrap.dedent(body), fields.get("Author", ""))
    if "Subject" not in fields or "Description" in fields:
        return Header.parse(preamble)
    subject = re.sub(r"^(\s*(Re:|Fwd:|\[[^]]*\b(PATCH|RFC)\b[^]]*\]))+\s*", "", _decoded_words(fields["Subject"]))
    author = _decoded_words(fields.get("From") or fields.get("Author", ""))
    header = Header.from_message(f"{subject}\n\n{body}", re.sub(r'^"(.*)" <', r"\1 <", author))
    kept = tuple((key, value) for key, value in fields.items() if re.match("Origin|Forwarded|Bug", key))
    return replace(header, fields=(*kept, *header.fields))


def _decoded_words(value: str) -> str:
    try:
        return " ".join(str(make_header(decode_header(value))).split()) if "=?" in value else value.strip()
    except (MessageError, LookupError, UnicodeError):
        return value
