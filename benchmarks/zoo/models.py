"""The models of the zoo, as `models.toml` lists them."""

import tomllib
from pathlib import Path, PurePosixPath
from typing import NamedTuple

ROOT = Path(__file__).parents[2]


class Entry(NamedTuple):
    """The fields are described in `models.toml`."""

    name: str
    path: str
    package: str | None = None
    hub: str | None = None
    sha256: str | None = None
    licence: str | None = None
    recorded: str | None = None
    tolerance: float = 1e-4
    reference_evaluator: bool = False

    def location(self, cache: Path) -> Path:
        is_published = self.package is not None or self.hub is not None
        return cache / self.name / PurePosixPath(self.path).name if is_published else ROOT / self.path


def entries() -> dict[str, Entry]:
    table = tomllib.loads(Path(__file__).with_name("models.toml").read_text(encoding="utf-8"))
    return {name: Entry(name, **fields) for name, fields in table.items()}
