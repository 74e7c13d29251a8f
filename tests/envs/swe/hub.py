"""Rows in the shapes that R2E-Gym and the MLPerf benchmark publish, about the toy image."""

import json

from tests.sandbox.images import ROW


def file_diff(path, *lines):
    kinds = {" ": "context", "-": "deleted", "+": "added"}
    hunk = {
        "descriptor": {"old_range": {"start": 1, "length": 2}, "new_range": {"start": 1, "length": 2}, "section": ""},
        "line_group": {"all_lines": [{"type": kinds[line[0]], "content": line[1:]} for line in lines]},
    }
    return {"header": {"file": {"path": path}, "misc_line": None}, "index_line": {"mode": "100644"}, "hunks": [hunk]}


def hub_row(number, repository="pillow"):
    diffs = [
        file_diff("calc.py", " def add(a, b):", "-    return a - b", "+    return a + b"),
        file_diff("Tests/test_calc.py", " a", "-b", "+c"),
    ]
    return {
        "repo_name": repository,
        "commit_hash": f"{number:040x}",
        "docker_image": f"someone/{repository}_final:{number:040x}",
        "problem_statement": f"Issue {number}",
        "expected_output_json": ROW["expected_output_json"],
        "parsed_commit_content": json.dumps({"file_diffs": diffs}),
        "num_non_test_lines": number % 23,
    }


def pillow_id(number):
    return f"python-pillow__Pillow-{number:040x}"


def benchmark_row(number):
    known = {"instance_id": pillow_id(number), "repo": "python-pillow/Pillow", "base_commit": f"{number:040x}^"}
    metadata = known | {"problem_statement": f"Issue {number}", "instance_dict": json.dumps(known | hub_row(number))}
    return {"agent_ref": {}, "responses_create_params": {"metadata": metadata}}


def write_lines(path, items):
    path.write_text("".join(f"{item if isinstance(item, str) else json.dumps(item)}\n" for item in items))
    return str(path)
