"""Which suites there are, and which cases a word selects."""

import fnmatch
from collections.abc import Sequence
from pathlib import Path

from kubeletkit.core import UsageError

SUITES = Path(__file__).parent.parent / "suites"


def suites() -> dict[str, Path]:
    return {suite_of(path): path for path in sorted(SUITES.glob("test_*.py"))}


def suite_of(path: Path) -> str:
    return path.stem.removeprefix("test_")


def locate(names: Sequence[str]) -> list[Path]:
    """The files of these suites, or of all. A name that ends in `.py` is a file of scenarios."""
    known = suites()
    for name in names:
        if name not in known and not (name.endswith(".py") and Path(name).is_file()):
            raise UsageError(f"there is no suite {name!r}; the suites are {', '.join(known)}")
    return [known.get(name) or Path(name).absolute() for name in dict.fromkeys(names or known)]


def selects(word: str, id: str) -> bool:
    """Whether a word of `--only` names this case: its id, or a pattern such as `RS-G*`."""
    return fnmatch.fnmatchcase(id.upper(), word.upper())
