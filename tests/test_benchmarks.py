"""The benchmark runs. Its figures are not tested."""

import json

import pytest
from diffusers.hooks.group_offloading import ModuleGroup

from benchmarks import hardware, series, traffic
from benchmarks.__main__ import main


def test_a_race_of_tiny_models(tmp_path):
    arguments = ["dit", "--smoke", "--steps", "3", "--rounds", "1", "--peers", "stepfold", "--together", "600"]
    assert main([*arguments, "--json", str(tmp_path / "race.json")]) == 0
    (race,) = json.loads((tmp_path / "race.json").read_text())["races"]
    assert [row["kind"] for row in race["contenders"] if not row["failure"]] == ["eager", "stepfold"]


@pytest.mark.slow
def test_a_series_of_tiny_requests(capsys, monkeypatch):
    monkeypatch.setitem(series.SERIES, "qwen", ("qwen", 3, [{"prompt_tokens": 5}, {"prompt_tokens": 9}]))
    series.main(["qwen", "--smoke", "--rounds", "1", "--peers", "stepfold"])
    header, _, _, row = (line.split(" | ") for line in capsys.readouterr().out.strip().splitlines()[-4:])
    assert header[1:3] == ["5 tokens", "9 tokens"] and row[0] == "| stepfold" and float(row[-1].strip(" |")) < 1e-4


def test_the_count_of_fetched_bytes(capsys, monkeypatch):
    monkeypatch.setattr(ModuleGroup, "_transfer_tensor_to_device", ModuleGroup._transfer_tensor_to_device)
    traffic.main(["--smoke", "--steps", "3"])
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines()[2:]]
    assert len(rows) == 8 and 0 < int(rows[3][3]) < int(rows[0][3])


@pytest.mark.parametrize("peer", ["eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_the_count_of_launches(peer, capsys):
    pytest.importorskip("triton")
    from benchmarks.launches.__main__ import main

    main(["wan", "--blocks", "1", "--peers", peer, "stepfold"])
    other, ours, _ = (line.split(" | ") for line in capsys.readouterr().out.splitlines()[2:])
    assert other[1].lower() == peer and 0 < float(ours[4]) < float(other[4])


def test_the_hardware_list_keeps_each_result_and_goes_on_after_a_failure(tmp_path, monkeypatch, capsys):
    pieces = {"hangs": "-c 'print(1 + 1); import time; time.sleep(600)'", "fails": "-c 1/0", "works": "-c 'print(7)'"}
    monkeypatch.setattr(hardware, "PIECES", pieces)
    out = ["--out", str(tmp_path / "out.txt")]
    assert hardware.main(["hangs", "--seconds", "2", *out]) == hardware.main(["fails", "works", *out]) == 1
    assert capsys.readouterr().out == "hangs: stopped after 2 s\nfails: failed with status 1\nworks: done\n"
    assert {"2", "ZeroDivisionError: division by zero", "7"} <= set((tmp_path / "out.txt").read_text().splitlines())


@pytest.mark.slow
def test_ranks_race_and_agree(capfd):
    from benchmarks import ranks

    ranks.main(["--smoke", "--steps", "2", "--rounds", "1"])
    rows = [line.split() for line in capfd.readouterr().out.splitlines() if " on " in line]
    assert len(rows) == 4 and all(float(row[-1]) < 1e-4 for row in rows)
