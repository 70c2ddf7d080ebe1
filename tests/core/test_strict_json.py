import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from posttrain.core.strict_json import dumps


@dataclass(frozen=True)
class Result:
    interval: tuple
    extra: dict


def test_results_become_plain_json_with_null_for_what_is_not_finite():
    result = Result((float("nan"), -np.inf), {"out": Path("run"), "n": np.int64(3), "x": np.float32("nan")})
    assert dumps(result) == '{"interval": [null, null], "extra": {"out": "run", "n": 3, "x": null}}'


def test_any_text_stays_on_one_encodable_line():
    text = "a\u2028b\x85\n\ud83d"
    (line,) = dumps(text).splitlines()
    assert json.loads(line.encode()) == text
