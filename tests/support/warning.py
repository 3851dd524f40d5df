"""Warning a job as a scheduler does."""

import os
from contextlib import suppress

from tests.support.carrying import family


def warn_all(pid, number):
    """Every process of the job, and the program first."""
    for each in reversed(family(pid)):
        with suppress(ProcessLookupError):
            os.kill(each, number)
