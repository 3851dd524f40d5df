"""`ckpt completion`. Its script has the shell call it again at each Tab, with the line so far."""

from argparse import SUPPRESS
from importlib.resources import files

from ...streams import writing_stdout
from .. import options
from .offers import offer_for
from .quoting import answer_for_bash, answer_for_zsh, split


def completion(arguments: list[str]) -> None:
    parser = options.command(
        "completion",
        "Print the script with which a shell completes commands, options and job names.",
        'eval "$(ckpt completion bash)"      # in ~/.bashrc',
        'eval "$(ckpt completion zsh)"       # in ~/.zshrc, after compinit',
        refuses=["--server", "--timeout", "--json"],
    )
    parser.add_argument("shell", choices=["bash", "zsh"])
    parser.add_argument("--line", help=SUPPRESS)
    parser.add_argument("--word", default="", help=SUPPRESS)  # the end that bash will replace
    flags = parser.parse_args(arguments)
    if flags.json or flags.server is not None or flags.timeout is not None:
        parser.error("this prints a script, and takes no --json, --server or --timeout")
    if flags.line is None:
        lines = files(__package__).joinpath(f"ckpt.{flags.shell}").read_text().splitlines()
    elif flags.shell == "bash":
        lines = answer_for_bash(offer_for(split(flags.line).words[1:]), flags.line, flags.word)
    else:
        lines = answer_for_zsh(offer_for(split(flags.line).words[1:]))
    with writing_stdout():
        print(*lines, sep="\n")
