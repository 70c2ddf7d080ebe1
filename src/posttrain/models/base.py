"""The model that LoRA adapters were trained on. They record it, as on any other they give other results."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from pydantic import TypeAdapter

from posttrain.core.errors import UserError
from posttrain.models import fingerprints

ADAPTER_CONFIG = "adapter_config.json"
_RECORD = "base_model.json"


@dataclass(frozen=True)
class Base:
    location: str
    """A Hub id or an absolute path. In the record, a path starts from the adapters' folder."""
    fingerprints: dict[str, str]

    @classmethod
    def at(cls, location: str) -> Self:
        absolute = str(Path(location).resolve()) if Path(location).is_dir() else location
        return cls(absolute, fingerprints.of_network(location))

    def record_in(self, adapters: Path) -> None:
        is_path = Path(self.location).is_absolute()
        location = os.path.relpath(self.location, adapters.resolve()) if is_path else self.location
        (adapters / _RECORD).write_text(json.dumps(vars(self) | {"location": location}, indent=2))


def find_base(adapters: Path, named: str) -> str:
    """The base that their config has `named`, or the same model if it has moved along with them."""
    advice = (
        f"If the base has moved, put its new path in base_model_name_or_path, in {adapters / ADAPTER_CONFIG}."
    )
    recorded = _read(adapters / _RECORD)
    is_gone = Path(named).is_absolute() and not (Path(named) / "config.json").is_file()
    if recorded is None and not is_gone:
        return named
    if recorded:
        found = {} if is_gone else fingerprints.of_network(named)
        if found == recorded.fingerprints:
            return named
        beside = (adapters / recorded.location).resolve()
        if (beside / "config.json").is_file() and Base.at(str(beside)).fingerprints == recorded.fingerprints:
            return str(beside)
        if changed := [part for part in found if found[part] != recorded.fingerprints.get(part)]:
            raise UserError(
                f"The adapters in {adapters} were trained on another base model: the {' and '.join(changed)} "
                f"of {named} changed since then. Restore that model. {advice}"
            )
    raise UserError(f"The adapters in {adapters} were trained on {named}, which is not there. {advice}")


def _read(record: Path) -> Base | None:
    """Adapters from release 0.1.0, or from another program, have no record."""
    try:
        return TypeAdapter(Base).validate_json(record.read_bytes()) if record.is_file() else None
    except ValueError:
        raise UserError(f"{record} is damaged. Restore it, or delete it to use the base unchecked.") from None
