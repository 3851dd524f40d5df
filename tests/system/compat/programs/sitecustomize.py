"""Notes in the file $COMPAT_VARIABLES each environment variable that ckptserver asks for."""

import os
import sys

_NOTES = os.environ["COMPAT_VARIABLES"]


def _noting(method):
    def noted(environ, name, *rest):
        if sys._getframe(1).f_globals["__name__"].partition(".")[0] == "ckptserver":
            with open(_NOTES, "a") as notes:
                print(name, file=notes)
        return method(environ, name, *rest)

    return noted


for _name in ("get", "__getitem__", "__contains__"):
    setattr(type(os.environ), _name, _noting(getattr(type(os.environ), _name)))
