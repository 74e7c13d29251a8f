import os

import numpy as np
from safetensors.numpy import save_file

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
