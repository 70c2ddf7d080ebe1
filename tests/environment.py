"""A plugin, so that it runs before torch and Triton are imported."""

import os

ON_CARD = bool(os.environ.get("POSTTRAIN_TEST_GPU"))
if not ON_CARD:
    os.environ |= {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"}
