"""The entry points of `ckpt-condor-plugin` and `ckpt-condor-cleanup`, which HTCondor calls."""

import os
import sys
from collections.abc import Callable, Collection
from contextlib import closing
from functools import partial

from .._version import __version__
from ..client.config import load_config
from ..client.operations import Operations
from ..config.classad import text_of, unparse
from ..integrations.htcondor import checkpoints
from ..integrations.htcondor.answers import read_requests, write_answers
from ..integrations.htcondor.sandbox import TOKEN_FILE, first_present, read_ad, use_own_home
from ..integrations.htcondor.transfer import PluginCall
from ..integrations.htcondor.urls import SCHEMES, parse_url
from ..model.errors import Invalid
from ..system.disk import durable
from .common import run_command, say

_PLUGIN = "ckpt-condor-plugin"
_PLUGIN_HELP = f"""\
usage: {_PLUGIN} -classad
       {_PLUGIN} -infile FILE -outfile FILE [-upload]

HTCondor's transfer plug-in for ckpt:// and ckpts:// URLs. Add it to FILETRANSFER_PLUGINS.
The token is $_CONDOR_CREDS/ckpt.use, else ./{TOKEN_FILE}, else where ckpt finds it."""
_CAPABILITIES = {
    "MultipleFileSupport": True,
    "PluginType": "FileTransfer",
    "PluginVersion": __version__,
    "SupportedMethods": ",".join(SCHEMES),
    "ProtocolVersion": 2,
}

_CLEANUP = "ckpt-condor-cleanup"
_CLEANUP_HELP = f"""\
usage: {_CLEANUP} -from ckpt://HOST/OWNER/.../JOBID/NNNN [-token-file FILE] [-jobad FILE]

HTCondor's clean-up plug-in. Name it in the CHECKPOINT_DESTINATION_MAPFILE.
It removes the whole checkpoint, so -prefix, -delete and -ignore-missing-files change nothing.
The token is the -token-file, else {TOKEN_FILE} in the job's Iwd, else where ckpt finds it."""
# HTCondor kills a clean-up call after 20 seconds, and the cause would go unsaid.
_CLEANUP_SECONDS = 15.0


def _options(valued: Collection[str], switches: Collection[str]) -> dict[str, str]:
    """Not argparse: a value is a file's name, which may begin with a dash."""
    options, arguments = {}, iter(sys.argv[1:])
    for name in arguments:
        if name in switches:
            options[name] = ""
        elif name not in valued:
            raise Invalid(f"there is no option {name!r}; see --help")
        elif (value := next(arguments, None)) is None:
            raise Invalid(f"{name} needs a value; see --help")
        else:
            options[name] = value
    return options


def _transfer() -> int:
    options = _options(("-infile", "-outfile"), ("-classad", "-upload"))
    if "-classad" in options:
        for name, value in _CAPABILITIES.items():
            print(f"{name} = {unparse(value).decode()}")
        return 0
    if not {"-infile", "-outfile"} <= options.keys():
        raise Invalid("give -classad, or both -infile and -outfile; see --help")
    requests = read_requests(options["-infile"])
    with durable.opened(options["-outfile"], os.O_WRONLY | os.O_CREAT) as out:
        answers = PluginCall("-upload" in options, partial(say, _PLUGIN)).run(requests)
        write_answers(out, answers)
    for text in dict.fromkeys(str(answer.error) for answer in answers if answer.error):
        say(_PLUGIN, text)
    return next((answer.status for answer in answers if answer.status), 0)


def _clean_up() -> int:
    # The manual of HTCondor says -file where its programs say -delete.
    valued = ("-from", "-token-file", "-jobad", "-prefix", "-delete", "-file")
    options = _options(valued, ("-ignore-missing-files",))
    if "-from" not in options:
        raise Invalid("give the checkpoint's URL with -from; see --help")
    url = parse_url(os.fsencode(options["-from"]))
    job, label = url.as_checkpoint()
    # An overlapping pass may delete the ad. The job is then running, and we are in its Iwd.
    folder = os.fsdecode(text_of(read_ad(options.get("-jobad")), "Iwd"))
    named = os.path.expanduser(options.get("-token-file", ""))
    token_file = first_present([named, os.path.join(folder, TOKEN_FILE)])
    config = load_config(url.server, token_file=token_file)
    timeout = min(config.timeout, _CLEANUP_SECONDS)
    with closing(Operations(config._replace(timeout=timeout))) as ops:
        checkpoints.discard(ops, job, label)
    return 0


def _main(program: str, help_text: str, command: Callable[[], int]) -> int:
    def run() -> int | None:
        if sys.argv[1:] in (["-h"], ["-help"], ["--help"]):
            return print(help_text)
        if sys.argv[1:] == ["--version"]:
            return print(program, __version__)
        use_own_home()
        return command()

    return run_command(program, run)


def plugin() -> int:
    return _main(_PLUGIN, _PLUGIN_HELP, _transfer)


def cleanup() -> int:
    return _main(_CLEANUP, _CLEANUP_HELP, _clean_up)
