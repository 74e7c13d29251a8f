import os

import numpy as np
import pytest
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models

from etude.core.errors import EtudeError
from etude.runs import atomic


def test_weights_are_as_readable_as_the_files_beside_them(tmp_path):
    umask = os.umask(0o027)
    try:
        with atomic.replacing(tmp_path / "model") as draft:
            draft.mkdir()
            (draft / "config.json").write_text("{}")
            save_file({"weight": np.zeros(1)}, draft / "model.safetensors")
    finally:
        os.umask(umask)
    assert [path.stat().st_mode & 0o777 for path in (tmp_path / "model").iterdir()] == [0o640, 0o640]


def test_a_full_disk_is_named_when_a_library_raises_no_os_error(tmp_path):
    refusal = pytest.raises(EtudeError, match="model cannot be written: No space left")
    with refusal, atomic.replacing(tmp_path / "model"):
        Tokenizer(models.BPE()).save("/dev/full")


def test_other_failures_of_a_write_are_left_as_they_are(tmp_path):
    with pytest.raises(Exception, match=r"^No such file .*os error 2"), atomic.replacing(tmp_path / "model") as draft:
        Tokenizer(models.BPE()).save(str(draft / "tokenizer.json"))
