"""What the user wrote, the program saved and the server kept, and the three checks on that."""

import re
from dataclasses import dataclass
from itertools import groupby

import ckptserver

JOB = "sim"
KEEP = 2
_STATE = re.compile(r"state|latest|step-\d+/state")
_WARNING = re.compile(
    r"warning: .*(not stored|being retried|deadline came|no new checkpoint|stored no checkpoint"
    r"|last checkpoint stands)"
)


def files_in(folder):
    paths = {str(path.relative_to(folder)): path for path in folder.rglob("*")}
    return {name: path.read_bytes() for name, path in paths.items() if path.is_file()}


def step_of(files):
    """Each save writes a higher step than any before it. With no state, the step is 0."""
    found = (re.match(rb"step (\d+) ", files[path]) for path in files if _STATE.fullmatch(path))
    return max((int(match[1]) for match in found if match), default=0)


@dataclass
class Save:
    step: int
    said_before: int
    """The length of the runner's stderr when the save began."""
    acknowledged: bool = False


class Record:
    def __init__(self, client, scratch):
        self._client, self._scratch = client, scratch
        self._edits = {}
        self._seen = {}
        self._newest_step = None
        self._states = {None}
        self.saves = []
        """Of the current run."""

    def user_wrote(self, path, content):
        self.replacing(path)
        self._edits[content] = path

    def replacing(self, path):
        """What the user or the program overwrites or deletes is not lost by `ckpt run`."""
        if path.is_file():
            self._edits.pop(path.read_bytes(), None)

    def saving(self, files, said_before):
        self._states.add(files.get("state"))
        self.saves.append(Save(step_of(files), said_before))
        return self.saves[-1]

    def check_edits(self, folders):
        found = {content for folder in folders for content in files_in(folder).values()}
        lost = [str(path) for content, path in self._edits.items() if content not in found]
        assert not lost, f"lost an edit: what the user wrote to {lost[0]} is in no folder"

    def _kept(self):
        while True:
            try:
                numbers = [each.number for each in self._client.list(JOB)]
            except ckptserver.NotFound:
                return []
            try:
                for number in set(numbers) - set(self._seen):
                    self._client.restore(JOB, self._scratch / str(number), number=number)
                    self._seen[number] = files_in(self._scratch / str(number))
                return numbers
            except ckptserver.NotFound:
                continue  # it was pruned meanwhile

    def check_checkpoints(self):
        """Only checkpoints with something in them, each unlike the one before, replace another."""
        kept = self._kept()
        self._newest_step = step_of(self._seen[kept[-1]]) if kept else None
        for number, files in list(self._seen.items()):
            assert files.get("state") in self._states, f"checkpoint {number} is of no save"
            if number not in kept:
                del self._seen[number]
                newer = [self._seen[each] for each in kept if each > number]
                different = len(list(groupby(each for each in newer if any(each.values()))))
                if any(files.values()) and files not in newer and different < KEEP:
                    assert different >= (1 if self._is_finished() else KEEP), (
                        f"pushed out a checkpoint: {number} has gone, and of {kept} only "
                        f"{different} hold something new"
                    )

    def _is_finished(self):
        return any(job.state == "finished" for job in self._client.jobs())

    def is_stored(self, index):
        """As of the last look at the checkpoints: this save, or one that has overtaken it."""
        return self._newest_step in [save.step for save in self.saves[index:]]

    def is_warned_of(self, index, said):
        return bool(_WARNING.search(said, self.saves[index].said_before))

    def check_saves(self, said, killed):
        """A runner that was killed could not warn, but it must have kept its word."""
        for index, save in enumerate(self.saves):
            excused = not save.acknowledged and (killed or self.is_warned_of(index, said))
            assert self.is_stored(index) or excused, (
                f"dropped a save: step {save.step} is neither stored nor warned of, and the "
                f"newest checkpoint has step {self._newest_step}"
            )
        self.saves = []
