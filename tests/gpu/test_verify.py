"""`safetrain verify` on GPUs, where it also trips a device assert."""

import pytest

from tests.diagnose.test_verify import not_passed, verify
from tests.helpers import TOY, flags


@pytest.mark.slow
def test_every_check_passes_in_fp16(tmp_path, gpus):
    result = verify(TOY, *flags(exp_dir=tmp_path, world_size=gpus.count, gpu=1, dtype="fp16"), gpus=gpus.env)
    assert not not_passed(result) and "assert" in result["checks"]
