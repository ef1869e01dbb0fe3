"""Jobs whose shell reads the login files first, which is where `module` and a user's settings come from.

Debian's /etc/profile replaces PATH. So the job is given two variables, whose directories go back before
and after whatever the login files leave there.
"""

from __future__ import annotations

import os
import re

PATH_FIRST, PATH_LAST = "RMGR_PATH_FIRST", "RMGR_PATH_LAST"
BOURNE_SHELLS = ("sh", "bash", "dash", "ksh", "ksh93", "mksh", "zsh")
C_SHELLS = ("csh", "tcsh")
_PATH = f'"${{{PATH_FIRST}}}:${{PATH}}:${{{PATH_LAST}}}"'
_BOURNE_START = f"PATH={_PATH}; "
# A C shell takes -l only as its one argument, so it cannot be both a login shell and given a script.
_C_START = (
    f"if (-r /etc/csh.login) source /etc/csh.login\nif (-r ~/.login) source ~/.login\nsetenv PATH {_PATH}\n"
)


class _Script:
    def __init__(self, script: bytes) -> None:
        line, _, self.body = script.partition(b"\n") if script.startswith(b"#!") else (b"", b"", script)
        self.line = os.fsdecode(line[2:]).strip()
        words = self.line.split() or ["/bin/sh"]
        if os.path.basename(words[0]) == "env":
            words = [word for word in words[1:] if word != "-S"] or words
        self.program, *self.flags = words
        self.name = os.path.basename(self.program)

    def under(self, words: list[str], start: str = "") -> bytes:
        # A #! line passes one argument, and does not search PATH.
        if len(words) > 2 or not words[0].startswith("/"):
            from shlex import join

            words = ["/usr/bin/env", "-S", join(words)]
        return os.fsencode(f"#!{' '.join(words)}\n{start}") + self.body


def interpreter_of(script: bytes) -> str:
    """The name, without its directory."""
    return _Script(script).name


def interpreter_path(script: bytes) -> str | None:
    """None for one that is looked for on PATH."""
    program = _Script(script).program
    return program if program.startswith("/") else None


def with_shell(script: bytes, shell: str) -> bytes:
    """In place of its own interpreter. Options such as -l and -e stay if they mean the same to both."""
    parsed = _Script(script)
    names = {parsed.name, os.path.basename(shell)}
    alike = len(names) == 1 or names.issubset(BOURNE_SHELLS) or names.issubset(C_SHELLS)
    return parsed.under([shell, *parsed.flags] if alike else [shell])


def is_login_script(script: bytes) -> bool:
    """Its own #! line has a Bourne shell read the login files."""
    parsed = _Script(script)
    return parsed.name in BOURNE_SHELLS and any(
        re.fullmatch("--login|-[a-zA-Z]*l[a-zA-Z]*", it) for it in parsed.flags
    )


def as_login_script(script: bytes, login_shell: str = "/bin/sh") -> bytes:
    """A shell reads its own login files. Any other interpreter, and a plain sh, is started by `login_shell`."""
    parsed, outer = _Script(script), os.path.basename(login_shell)
    flags = [re.sub("^(-[a-zA-Z]*)l", r"\1", flag) for flag in parsed.flags if flag not in ("-l", "--login")]
    if parsed.name in C_SHELLS:
        # -f asks for no start-up files.
        return parsed.under([parsed.program, *flags], "" if "f" in "".join(flags) else _C_START)
    if parsed.name in BOURNE_SHELLS and (parsed.name != "sh" or outer == "sh" or outer not in BOURNE_SHELLS):
        if not all(re.fullmatch("-[aeouvxCE]*|[a-z]+", flag) for flag in flags):
            # Such as --noprofile: its author has chosen how it starts.
            return script
        # Login files are not written for -e or -u. On the script's own second line, so that no number changes.
        settings = " ".join(flag for flag in flags if flag != "-")
        return parsed.under([parsed.program, "-l"], _BOURNE_START + f"set {settings}; " * bool(settings))
    starter = login_shell if outer in BOURNE_SHELLS else "/bin/sh"
    interpreter = parsed.line.split(None, 1) or [parsed.program]
    return parsed.under([*as_login_command(starter, 'exec "$@"'), outer, *interpreter])


def as_login_command(shell: str, line: str) -> list[str]:
    name = os.path.basename(shell)
    if name in C_SHELLS:
        return [shell, "-c", _C_START + line]
    return [shell, "-l", "-c", _BOURNE_START * (name in BOURNE_SHELLS) + line]
