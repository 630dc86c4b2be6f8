"""Mailboxes and ``git log -p``: splitting them into commits, and reading author and message."""

import email
import email.policy
import re
import textwrap
from dataclasses import replace
from email.errors import MessageError
from email.header import decode_header, make_header

from forkq.base.text import decode, encode
from forkq.importer.transport import without_fences
from forkq.patch.header import Header

_MAIL = re.compile(r"^From (?:[0-9a-f]{40,64} |\S+ +\w{3} \w{3} [ \d]\d \d\d:).*\n(?=[\w-]+: )", re.MULTILINE)
_COMMIT = re.compile(r"^commit [0-9a-f]{7,64}\b.*\n(?=Merge:|Author:|tree [0-9a-f])", re.MULTILINE)
_ONELINE = re.compile(r"^[0-9a-f]{7,64} (.*)\n(?=diff --git |[0-9a-f]{7,64} )", re.MULTILINE)
_STAT_END = re.compile(r"^ \d+ files? changed.*\n( \w.*\n)*\n(?=diff --git )", re.MULTILINE)
_DIFF_START = re.compile(r"^(diff --git |--- .*\n\+\+\+ .*\n@@)", re.MULTILINE)
_DIFFSTAT = re.compile(r"^ \S.*\| +(\d+ ?[-+]*|Bin.*)$|^ \d+ files? changed.*|^ (create|delete) mode .*", re.MULTILINE)
_NOISE = re.compile(
    r"^(diff -.*|Index: .*|={20,}|Only in .*|index [0-9a-f]+\.\..*|(\S*[$#%]|PS .*>) (git|diff|cat) .*)$", re.MULTILINE
)


def split_messages(text: str, notes: list[str]) -> list[str]:
    """One text for each commit. Mails come in the order of their numbers, and a log as it is."""
    for separator in (_MAIL, _COMMIT, *([_ONELINE] if _ONELINE.match(text) else [])):
        starts = [match.start() for match in separator.finditer(text)]
        if starts and not re.search(r"^@@ ", text[: starts[0]], re.MULTILINE):
            parts = [text[start:end] for start, end in zip(starts, [*starts[1:], len(text)], strict=True)]
            return _by_number([_decoded_mail(part, notes) for part in parts]) if separator is _MAIL else parts
    return [_decoded_mail(text, notes)]


def is_from_log(message: str) -> bool:
    return bool(_COMMIT.match(message) or _ONELINE.match(message))


def commit_id(message: str) -> str | None:
    match = re.match(r"(?:From|commit) (?!0{40})([0-9a-f]{40,64})\b", message)
    return match[1] if match else None


def _by_number(mails: list[str]) -> list[str]:
    """A mailbox keeps mails as they arrived. Sort them if their subjects number one series."""
    found = [re.search(r"^Subject: \[[^]]*?(\d+)/(\d+)\]", mail, re.MULTILINE) for mail in mails]
    numbered = {int(match[1]): mail for match, mail in zip(found, mails, strict=True) if match}
    one_series = len(numbered) == len(mails) and len({match[2] for match in found if match}) == 1
    return [numbered[number] for number in sorted(numbered)] if one_series else mails


def split_quoted(message: str) -> tuple[str, str]:
    """The part of a commit's text that only quotes a diff, if there is one, and the rest.

    A diff in a Markdown code block is a quotation if another follows outside one. So is whatever stands above the
    diffstat or the ``diff --git`` line in a mail that git wrote.
    """
    outside = without_fences(message)
    start = match.start() if (match := _DIFF_START.search(outside)) else 0
    if _MAIL.match(message):
        stats = [match.end() for match in _STAT_END.finditer(outside)]
        start = stats[-1] if stats else max(start, outside.find("\ndiff --git ") + 1)
    if not re.search(r"^(@@ |diff --git )", message[:start], re.MULTILINE):
        return "", message
    return message[:start], message[start:]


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
    if oneline := _ONELINE.match(f"{preamble}diff --git "):
        return Header(oneline[1])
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
