"""The user's options for sbatch. Those that unpause does not need to understand pass through as typed."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from unpause.errors import Refused

_LONG = {
    **{"-a": "--array", "-d": "--dependency", "-G": "--gpus", "-H": "--hold", "-J": "--job-name", "-b": "--begin"},
    **{"-N": "--nodes", "-n": "--ntasks", "-o": "--output", "-p": "--partition", "-t": "--time"},
    **{"-Q": "--quiet", "-W": "--wait", "--tasks-per-node": "--ntasks-per-node"},
}
_REFUSED = {
    "--array": "Use `unpause sweep --submit`, whose --jobs N limits how many run at once",
    "--wrap": "The job's command is `unpause train`",
    "--signal": "Set the time between the signal and the limit with --grace, before the --",
    "--test-only": "Use --dry-run, before the --",
    "--quiet": "It would hide the job's id",
    "--wait": "The job's id is needed at once. Wait for a job with another's --dependency",
}
_FOR_ONE_JOB = ("--hold", "--dependency", "--begin", "--deadline")


class Option(NamedTuple):
    name: str
    value: str | None = None

    @property
    def words(self) -> list[str]:
        if self.value is None:
            return [self.name]
        return [f"{self.name}={self.value}"] if self.name.startswith("--") else [self.name, self.value]


@dataclass(frozen=True)
class Options:
    given: tuple[Option, ...] = ()

    @classmethod
    def parse(cls, words: Sequence[str]) -> "Options":
        given: list[Option] = []
        for word in words:
            if re.search(r"[\n\r]", word):
                raise Refused(f"The sbatch option {word!r} holds a line break, which a batch script cannot.")
            if word.startswith("--") and word != "--":
                name, equals, value = word.partition("=")
                given.append(Option(_LONG.get(name, name), value if equals else None))
            elif re.match("-[A-Za-z]", word):
                given.append(Option(_LONG.get(word[:2], word[:2]), word[2:] or None))
            elif given and given[-1].value is None and given[-1].name != "--hold":
                given[-1] = Option(given[-1].name, word)
            else:  # sbatch would take it for the script
                raise Refused(f"{word} is not an option of sbatch. Configs and KEY=VALUE go before the --.")
        for option in given:
            if option.name in _REFUSED:
                raise Refused(f"{option.name} cannot be passed to sbatch. {_REFUSED[option.name]}.")
        return cls(tuple(given))

    @property
    def words(self) -> list[str]:
        return [word for option in self.given for word in option.words]

    def has(self, *names: str) -> bool:
        return any(option.name in names for option in self.given)

    def value(self, name: str) -> str | None:
        """The last one wins, as in sbatch."""
        values = [option.value for option in self.given if option.name == name]
        if values and not values[-1]:
            raise Refused(f"The sbatch option {name} has no value.")
        return values[-1] if values else None

    def lasting(self) -> "Options":
        """Those that a later job of the same run should have too."""
        return Options(tuple(option for option in self.given if option.name not in _FOR_ONE_JOB))
