import json
import shutil

import pytest

import posttrain
from tests.exporting.models import WHOLE_GROUPS


@pytest.fixture(scope="session")
def exportable(tiny_model):
    return lambda family="llama", **changes: tiny_model(family, **WHOLE_GROUPS | changes)


@pytest.fixture(scope="session")
def run(exportable, tmp_path_factory):
    """Two steps at w4a8, with held-out rows."""
    out = tmp_path_factory.mktemp("run")
    rows = {"data": "builtin:arithmetic", "limit": 4, "eval_data": "builtin:arithmetic:test", "eval_limit": 2}
    sizes = {"steps": 2, "prompts_per_step": 1, "group_size": 2, "max_new_tokens": 2}
    model = exportable(chat=True, tie_word_embeddings=False, max_position_embeddings=1024)
    posttrain.rl(model=model, out=out, quant="w4a8", **rows, **sizes)
    return out


@pytest.fixture
def edited(run, tmp_path):
    """A copy of the run, with other settings or logs."""

    def copy(command="rl", metrics=None, **settings):
        folder = shutil.copytree(run, tmp_path / "run")
        manifest = json.loads((folder / "posttrain.json").read_text())
        manifest |= {"command": command, "settings": manifest["settings"] | settings}
        (folder / "posttrain.json").write_text(json.dumps(manifest))
        if metrics is not None:
            (folder / "metrics.jsonl").write_text("".join(json.dumps(each) + "\n" for each in metrics))
        return folder

    return copy
