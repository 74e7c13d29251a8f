from urllib.parse import quote_plus

import pytest

from etude.core.records import Verdict

SECRET = "sk-7/7+1 planted"


@pytest.mark.parametrize(
    "name", ["MY_API_KEY", "HF_TOKEN", "judge_apikey", "AWS_SECRET_ACCESS_KEY", "PGPASSWORD", "GH_PAT", "API_KEY_2"]
)
def test_an_error_holds_no_secret_as_typed_or_in_a_url(monkeypatch, name):
    monkeypatch.setenv(name, f"{SECRET}\n")
    error = Verdict.broken(f"Bearer {SECRET}, at /v1?key={quote_plus(SECRET)}").error
    assert error == f"Bearer ${name}, at /v1?key=${name}"


def test_an_error_holds_no_password_of_an_address(monkeypatch):
    monkeypatch.setenv("DATABASE_URL", "postgres://me:planted77@db.invalid/rows")
    assert Verdict(False, 0.0, error="me:planted77 was refused").error == "me:$DATABASE_URL was refused"


@pytest.mark.parametrize(
    ("name", "value"), [("MAX_TOKENS", "100000"), ("PWD", "/project"), ("USE_AUTH", "false"), ("GIT_AUTHOR", "someone")]
)
def test_other_variables_stay_readable(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    assert Verdict.broken(f"No {value}.").error == f"No {value}."
