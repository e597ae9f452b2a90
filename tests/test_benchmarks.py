"""The benchmark runs. Its figures are not tested."""

import json

import numpy as np
import pytest
from diffusers.hooks.group_offloading import ModuleGroup

from benchmarks import hardware, results, series, traffic
from benchmarks.__main__ import main
from benchmarks.contenders import Contender
from benchmarks.race import Entry
from benchmarks.settings import Settings
from benchmarks.worker import Runner, SetUp
from benchmarks.workloads import WORKLOADS


@pytest.mark.slow
def test_a_race_of_tiny_models(tmp_path):
    arguments = ["dit", "--smoke", "--steps", "3", "--rounds", "1", "--peers", "stepfold", "--together", "600"]
    assert main([*arguments, "--json", str(tmp_path / "race.json")]) == 0
    (race,) = json.loads((tmp_path / "race.json").read_text())["races"]
    assert [row["kind"] for row in race["contenders"] if not row["failure"]] == ["eager", "stepfold"]


@pytest.mark.parametrize("solver", ["unipc", "dpm++"])
@pytest.mark.parametrize(
    "name", ["ddpm", "dit", *(pytest.param(name, marks=pytest.mark.slow) for name in ("sd15", "sd3", "flux"))]
)
def test_a_solver_takes_its_own_steps_from_the_same_noise(name, solver):
    settings = Settings(size=16, steps=6, smoke=True, cold=True, latent=True)
    runner = Runner(WORKLOADS[name](settings), Contender.parse(f"eager:sampler={solver}:steps=4"))
    if name == "ddpm":  # Only DDIM clips, which random weights would make the larger difference.
        runner.model.scheduler.register_to_config(clip_sample=False)
    (_, full), (_, other) = runner.request(0), runner.request(1)
    runner.set_up()
    _, output = runner.request(0)
    assert len(runner.model.scheduler.timesteps) == 4
    assert 0 < np.linalg.norm(output - full) < np.linalg.norm(output - other) / 2


def test_fewer_steps_are_lossy_set_no_baseline_and_have_their_own_curves():
    def entry(name, seconds, *errors):
        set_up = SetUp(0, 0, 0, {"note": "export reused"})
        return Entry(Contender.parse(name), 1, set_up, [seconds], [0.5 + np.array(errors)[:, None]])

    entries = [entry("eager", 8, 0, 0), entry("openvino", 4, 0, 0), entry("stepfold:min_psnr=45", 2, 0.01, 0.01)]
    entries += [entry(f"openvino:{options}", 1, 0.01, 0.1) for options in ("sampler=unipc:steps=5", "steps=5")]
    race = results.summarise(WORKLOADS["ddpm"](Settings()), entries, 1, 1, floor=30)
    plan, solver, _ = race["contenders"][2:]
    assert race["baseline"] == race["baseline_at_any_precision"] == "openvino"
    assert (solver["failure"], solver["speed"]) == (None, 4) and "0 of 2 at or above 45 dB" in plan["note"]
    assert solver["note"] == "median 30.0 dB, 1 of 2 at or above 30 dB; export reused"

    axes = pytest.importorskip("matplotlib.figure").Figure().subplots()
    from benchmarks.curves import draw

    draw(axes, race, own=False)
    assert [line.get_label() for line in axes.lines] == ["stepfold", "UniPC on OpenVINO", "fewer steps on OpenVINO"]


@pytest.mark.parametrize("option", ["sampler=euler", "steps=0", "steps=2.5"])
def test_a_bad_solver_option_is_refused(option):
    with pytest.raises(ValueError, match=option):
        Contender.parse(f"eager:{option}")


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
    rows = [
        line.split() for line in capfd.readouterr().out.splitlines() if line.startswith(("eager on", "stepfold on"))
    ]
    assert len(rows) == 4 and all(float(row[-1]) < 1e-4 for row in rows)
