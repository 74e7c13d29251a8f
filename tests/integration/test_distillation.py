import pytest

from tests.learner.test_teachers import check_distillation


@pytest.mark.parametrize("family", ["llama", "sdar"])
def test_a_student_nears_its_teacher_alike_when_resumed_or_served(family, model, tmp_path, monkeypatch):
    check_distillation(family, model, tmp_path, monkeypatch)
