"""Wrappers for the programs that a shell patch script starts: ``shell_tools.py PROGRAM ARGUMENT...``.

Each points its program at the scratch copy, and records whether an edit took effect. It runs with ``script_hooks``
loaded, and uses only the standard library. Like those hooks, it is a guard against accidents and no sandbox.
"""

import getopt
import os
import re
import shutil
import subprocess
import sys
import zlib
from pathlib import Path
from typing import Any

REAL_PATH = "FORKQ_REAL_PATH"  # the environment variable that holds the PATH without the wrappers
ALWAYS = ("python", "python3", *(f"python3.{minor}" for minor in range(9, 16)), "pip", "pip3", "uv", "sudo")
WRAPPED = "awk chmod cp dd ed find git grep install ln mkdir mv patch perl rm rsync sed tar tee touch truncate".split()  # noqa: SIM905
_SITE = re.compile(r"(?:\$\w+|\$\{\w+\}|~)?/(?:(?:[\w.*?+@\[\]-]|\$\w+|\$\{\w+\})*/)*?(?:site|dist|\*)-packages\b")
_HEADER = re.compile(rb"^(--- |\+\+\+ |\*\*\* |Index: )(\S+)", re.MULTILINE)


def redirect(text: str, site: str) -> str:
    """*text* with *site* in place of every absolute path of a site-packages folder."""

    def replacement(match: re.Match[str]) -> str:
        before = text[max(match.start() - 3, 0) : match.start()]
        if re.search(r"(?<![\w.-])-[A-Za-z]\Z", before) or not re.search(r"[\w.)*]\Z", before):
            return site
        return match[0]  # the end of a relative path, or of a pattern

    return _SITE.sub(replacement, text)


class Tools:
    def __init__(self, hooks: Any) -> None:
        self.hooks = hooks

    def main(self, name: str, arguments: list[str]) -> int:
        arguments = [redirect(word, self.hooks.site) for word in arguments]
        if name == "sudo":
            os.execvp("env", ["env", *(arguments[1:] if arguments[:1] in (["-E"], ["-n"]) else arguments)])
        if name.startswith("python"):
            return self.python(arguments)
        if name in ("pip", "pip3", "uv"):
            return self.pip(arguments)
        program = shutil.which(name, path=os.environ[REAL_PATH]) or name
        if name not in ("find", "grep"):
            for path in (word for word in (".", *arguments) if not word.startswith("-") and os.path.lexists(word)):
                if self.hooks.is_installed(real := os.path.realpath(path)):
                    return self.refuse(real)
        if name in ("patch", "git", "find", "grep"):
            return int(getattr(self, name)(program, arguments))
        if name in ("sed", "perl") and any(re.match(r"-[a-zA-Z0]*i|--in-place", word) for word in arguments):
            return self.edit_in_place(program, arguments)
        os.execv(program, [name, *arguments])

    def refuse(self, what: str) -> int:
        self.hooks.record("outside", what)
        print(f"forkq lets a patch script change only the scratch copy, not {what}", file=sys.stderr)
        return 1

    def pip(self, arguments: list[str]) -> int:
        if "show" not in arguments:
            return self.refuse(f"what `pip {' '.join(arguments)}` installs")
        if arguments[-1].replace("-", "_") not in self.hooks.tops:
            return 1
        print(f"Name: {arguments[-1]}\nVersion: {self.hooks.version}\nLocation: {self.hooks.site}")
        return 0

    def python(self, arguments: list[str]) -> int:
        """Run a script in this process, so that the hooks see which of its replacements miss."""
        while arguments and re.fullmatch(r"-[BEISsu]+", arguments[0]):  # some of these would turn the hooks off
            del arguments[0]
        first, *rest = arguments or ["-"]
        if arguments[:2] == ["-m", "pip"]:
            return self.pip(arguments[2:])
        if first == "-c" and rest:
            source, sys.argv = os.fsencode(rest[0]), ["-c", *rest[1:]]
        elif first == "-" or not first.startswith("-"):
            source, sys.argv = sys.stdin.buffer.read() if first == "-" else Path(first).read_bytes(), [first, *rest]
        else:
            os.execv(sys.executable, [sys.executable, *arguments])
        sys.path[0] = "" if first.startswith("-") else str(Path(first).absolute().parent)
        self.hooks.run(first, source)
        return 0

    def patch(self, program: str, arguments: list[str]) -> int:
        source = _option(arguments, "-i", "--input")
        folder = os.path.abspath(_option(arguments, "-d", "--directory") or ".")  # noqa: PTH100
        if source is None and arguments and re.search(r"\.(patch|diff)$", arguments[-1]):
            source = arguments.pop()
        text = sys.stdin.buffer.read() if source in (None, "-") else Path(folder, source or "").read_bytes()
        what = f"the patch of {os.fsdecode(header[2]) if (header := _HEADER.search(text)) else '?'}"
        what += f" (checksum {zlib.crc32(text):08x})"
        strip = int(_option(arguments, "-p", "--strip") or -1)
        if strip >= 0 and not f"{folder}/".startswith(f"{self.hooks.site}/"):  # as in `patch -p1 -d /`
            moved = _HEADER.sub(lambda match: self._in_scratch(match, folder, strip), text)
            text, folder = moved, self.hooks.site if moved != text else folder
        command = [program, "-d", folder, *([f"-p{strip}"] if strip >= 0 else []), *arguments]
        status = subprocess.run(command, input=text).returncode
        if "--dry-run" not in arguments:
            self.hooks.record("failed" if status else "hit", what)
        return status

    def _in_scratch(self, header: re.Match[bytes], folder: str, strip: int) -> bytes:
        """The header line of a diff with its path made relative to the scratch copy, if it names an installed file."""
        path = os.path.normpath("/".join([folder.rstrip("/"), *re.split("/+", os.fsdecode(header[2]))[strip:]]))
        moved = redirect(path, self.hooks.site)
        if not moved.startswith(f"{self.hooks.site}/"):
            return header[0]
        return header[1] + os.fsencode("x/" * strip + moved.removeprefix(f"{self.hooks.site}/"))

    def git(self, program: str, arguments: list[str]) -> int:
        applies = "apply" in arguments and "--check" not in arguments
        folder = Path(arguments[arguments.index("-C") + 1] if "-C" in arguments[:-1] else ".").resolve()
        if applies and not folder.is_relative_to(Path(self.hooks.site).parent):
            return self.refuse(str(folder))
        status = subprocess.run([program, *arguments]).returncode
        if applies:
            self.hooks.record("failed" if status else "hit", f"the patch {Path(arguments[-1]).name}")
        return status

    def find(self, program: str, arguments: list[str]) -> int:
        """A search of the whole machine finds the real installation: give the scratch copy's paths instead."""
        result = subprocess.run([program, *arguments], stdout=subprocess.PIPE)
        sys.stdout.buffer.write(os.fsencode(redirect(os.fsdecode(result.stdout), self.hooks.site)))
        return result.returncode

    def grep(self, program: str, arguments: list[str]) -> int:
        status = subprocess.run([program, *arguments], close_fds=False).returncode
        pattern = next((word for word in arguments if not word.startswith("-")), "")
        if len(pattern) > 3 and status < 2:
            self.hooks.record("absent" if status else "hit", pattern)
        return status

    def edit_in_place(self, program: str, arguments: list[str]) -> int:
        before = {word: Path(word).read_bytes() for word in arguments if os.path.isfile(word)}  # noqa: PTH113
        if Path(program).name == "sed":
            self._try_each_command(program, arguments)
        status = subprocess.run([program, *arguments]).returncode
        changed = any(Path(word).read_bytes() != data for word, data in before.items())
        expression = " ".join(word for word in arguments if word not in before and not word.startswith("-"))
        self.hooks.record("hit" if changed else "miss", expression)
        return status

    def _try_each_command(self, sed: str, arguments: list[str]) -> None:
        """Record which edits of a sed script take effect, by running it up to each command without writing."""
        words = [re.sub(r"^(-[Ersz]*)i.*|^--in-place.*", lambda match: f"{match[1] or '-'}s", w) for w in arguments]
        try:
            options, files = getopt.gnu_getopt(words, "e:Ersz", ["expression=", "regexp-extended"])
        except getopt.GetoptError:  # with -n or -f, only the script as a whole is judged
            return
        flags = [flag for flag, value in options if not value]
        script = "\n".join(value for _, value in options if value) or (files.pop(0) if files else "")
        ends = [match.start() for match in re.finditer(r"[;\n]|\Z", script)]
        start, before = 0, None
        for end in [0, *ends] if files and len(ends) > 1 else ():
            run = subprocess.run([sed, "--sandbox", *flags, "-e", script[:end], *files], capture_output=True)
            if run.returncode == 0:  # otherwise the command goes on past this separator
                command = script[start:end].strip("; \t\n")
                if re.match(r"s\W|/.*/\s*\{?\s*[acdis]", command):
                    self.hooks.record("miss" if run.stdout == before else "hit", command)
                start, before = end, run.stdout


def _option(arguments: list[str], short: str, long: str) -> str | None:
    """Take an option and its value out of *arguments*."""
    for index, word in enumerate(arguments):
        if match := re.fullmatch(rf"(?:(-[NRfstlEu]*){short[1]}|{long}=?)(.*)", word):
            value = match[2] or "".join(arguments[index + 1 : index + 2])
            arguments[index : index + (1 if match[2] else 2)] = [match[1]] if len(match[1] or "") > 1 else []
            return value
    return None


if __name__ == "__main__":
    sys.exit(Tools(sys.modules["sitecustomize"].hooks).main(sys.argv[1], sys.argv[2:]))
