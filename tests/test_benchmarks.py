"""The benchmark runs. Its figures are not tested."""

import json

from benchmarks.__main__ import main


def test_a_race_of_tiny_models(tmp_path):
    arguments = ["sdxl", "--smoke", "--steps", "3", "--rounds", "1", "--peers", "stepfold", "--together", "600"]
    assert main([*arguments, "--json", str(tmp_path / "race.json")]) == 0
    (race,) = json.loads((tmp_path / "race.json").read_text())["races"]
    assert [row["kind"] for row in race["contenders"] if not row["failure"]] == ["eager", "stepfold"]
