"""The Arrow files of a folder that `save_to_disk` wrote, for a `Dataset` or a `DatasetDict`."""

import json
from pathlib import Path

from posttrain.core.errors import UserError
from posttrain.tables.splits import SPLIT_NAMES, Split, choose_split


def saved_shards(folder: Path, split: Split | None) -> list[Path]:
    """Empty for any other folder. The folder's own list is followed, as `map` leaves its caches there too."""
    try:
        if (index := folder / "dataset_dict.json").is_file():
            names = json.loads(index.read_bytes())["splits"]
            is_lone = len(names) == 1 and names[0] not in SPLIT_NAMES
            name = choose_split(names, None if is_lone else split)
            if name is None:
                trouble = f"has no {split} split" if split else "holds several splits"
                raise UserError(
                    f"{folder} {trouble}. Name one of {', '.join(str(folder / n) for n in names)}."
                )
            folder /= name
        elif not ((folder / "state.json").is_file() and any(folder.glob("*.arrow"))):
            return []
        index = folder / "state.json"
        return [folder / shard["filename"] for shard in json.loads(index.read_bytes())["_data_files"]]
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{index} is not as `save_to_disk` writes it. Save the data set again.") from None
