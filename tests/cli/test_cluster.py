"""`generate --ray` and the Ray Serve example, on a Ray that these tests start on loopback."""

import io
import os
import re
import runpy
import signal
import socket
import time
from pathlib import Path

import diffusers
import psutil
import pytest
import requests
from commands import on_engines, original, same, stepfold
from helpers import ROOT
from PIL import Image
from pipelines import PIPELINES, prompt

from stepfold import StepfoldError, api
from stepfold.cli import cluster, main
from stepfold.cli.batch import Task
from stepfold.cli.connection import connect
from stepfold.cli.parser import make_parser
from stepfold.cli.recipe import Recipe
from stepfold.cli.speed import Speed


@pytest.fixture(scope="module")
def pipe():
    return PIPELINES["sd15"]()[0]


@pytest.fixture(scope="module")
def folder(pipe, tmp_path_factory):
    path = tmp_path_factory.mktemp("model")
    pipe.save_pretrained(path)
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [8]}
    unet = diffusers.UNet2DModel(8, **blocks, layers_per_block=1, norm_num_groups=4, add_attention=False)
    diffusers.DDIMPipeline(unet, diffusers.DDIMScheduler()).save_pretrained(path / "plain")
    return path


def test_workers_divide_the_cluster():
    nodes = [{"memory": 1.0}, {"CPU": 16.0, "GPU": 2.0}, {"CPU": 8.0, "GPU": 1.0}]
    assert cluster.divide(nodes, True, None) == (3, {"num_gpus": 1})
    assert cluster.divide(nodes, False, None) == (2, {"num_cpus": 8})
    assert cluster.divide(nodes, False, 5) == (5, {"num_cpus": 4})
    with pytest.raises(StepfoldError, match=r"has 3 GPUs.*lower --workers"):
        cluster.divide(nodes, True, 4)
    with pytest.raises(StepfoldError, match="has 0 GPUs"):
        cluster.divide([{"CPU": 4.0}], True, None)


def test_an_address_where_nothing_answers_is_refused(folder, tmp_path, capsys):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = "{}:{}".format(*closed.getsockname())
        assert main(["generate", str(folder), "--ray", "--ray-address", address, "--out", str(tmp_path)]) == 2
    assert f"no Ray cluster answers at {address}" in capsys.readouterr().err


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # Ray's own
class TestOnRay:
    @pytest.fixture(scope="class", autouse=True)
    def ray(self, folder):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("RAY_OVERRIDE_RESOURCES", '{"CPU": 2}')
            patch.setenv("STEPFOLD_CACHE", str(folder / "store"))
            with connect("local") as ray:
                yield ray

    def test_it_stays_on_this_machine(self, ray):
        assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"]
        processes = psutil.Process().children(recursive=True)
        listening = {c.laddr.ip for p in processes for c in p.net_connections() if c.status == psutil.CONN_LISTEN}
        assert listening and listening <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
        # Given this file, Ray does not ask cloud metadata services where it is.
        (reporter,) = (p for p in processes if "--modules-to-load=UsageStatsHead" in p.cmdline())
        assert Path(reporter.environ()["HOME"], "ray_bootstrap_config.yaml").is_file()
        assert reporter.environ()["RAY_USAGE_STATS_ENABLED"] == "0"

    @pytest.mark.slow
    def test_a_batch_survives_a_killed_worker(self, folder, pipe, tmp_path, capsys, monkeypatch):
        collect, killed = cluster.Cluster._collect, []

        def collect_and_kill(self, reference):
            """Kill the first worker, once it has made two pictures. Its next task is lost with it."""
            seat, result = self._running[reference], collect(self, reference)
            if seat.pictures == 2 and not killed:
                killed.append(int(seat.name.split()[-1]))
                os.kill(killed[0], signal.SIGKILL)
            return result

        monkeypatch.setattr(cluster.Cluster, "_collect", collect_and_kill)
        (tmp_path / "prompts.txt").write_text("\n".join(map(prompt, range(6))))
        out = tmp_path / "out"
        words = f"generate {folder} --ray --workers 2 --steps 2 --prompts {tmp_path}/prompts.txt --out {out}"
        stepfold(f"{words} --compare {tmp_path}/both.jpg")

        printed = capsys.readouterr()
        assert "a worker died on seed" in printed.err and on_engines(printed.out)
        assert sorted(os.listdir(out)) == [f"seed-{seed}.png" for seed in range(6)]
        for seed in range(6):
            assert same(out / f"seed-{seed}.png", original(pipe, seed, prompt=prompt(seed), num_inference_steps=2))
        rows = re.findall(r"process (\d+) +\d+ +\d+ +0 +(\d+)", printed.out)
        assert len(rows) >= 2 and (str(killed[0]), "0") in rows
        assert Image.open(tmp_path / "both.jpg").height > 4 * 256

    def test_a_workers_nans_end_the_run(self, tmp_path, capsys):
        pipe = PIPELINES["sd15"]()[0]
        pipe.unet.conv_out.bias[0] = float("nan")
        pipe.save_pretrained(tmp_path / "model")
        assert main(f"generate {tmp_path}/model --ray --workers 2 --prompt cat --out {tmp_path}/out".split()) == 1
        *notes, last = capsys.readouterr().err.splitlines()
        assert "NaN or infinite" in last and not os.listdir(tmp_path / "out")
        assert any("--workers 2 is more" in note for note in notes)

    @pytest.mark.slow
    def test_the_serve_example_survives_a_killed_replica(self, ray, folder, pipe):
        from ray import serve

        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            port = free.getsockname()[1]
        session = requests.Session()
        session.trust_env = False

        def get(**query):
            return session.get(f"http://127.0.0.1:{port}/", params=query, timeout=600)

        def serves(text, seed):
            for _ in range(600):
                if (response := get(prompt=text, seed=seed)).ok:
                    break
                time.sleep(0.5)
            expected = original(pipe, seed, prompt=text, num_inference_steps=2)
            return same(Image.open(io.BytesIO(response.content)), expected)

        serve.start(http_options={"host": "127.0.0.1", "port": port})
        try:
            example = runpy.run_path(str(ROOT / "examples" / "ray_serve.py"))
            handle = serve.run(example["build"]({"model": str(folder), "steps": "2", "backend": "torch"}))
            assert serves("blue cat", 5) and get(prompt="cat", seed="x").status_code == 400
            (replica,) = (p for p in psutil.Process().children(recursive=True) if "ServeReplica" in p.name())
            replica.kill()
            assert serves("old boat", 6)
            stages = handle.report.remote().result().stages
            assert all(stage.engine_calls and not stage.eager_calls and not stage.builds for stage in stages)
        finally:
            serve.shutdown()


@pytest.mark.parametrize("floor", [10, 200])
def test_a_worker_with_a_store_of_its_own_neither_builds_nor_searches(folder, tmp_path, monkeypatch, floor):
    """Any lossy plan keeps to the first floor, and none to the second."""
    monkeypatch.setattr("stepfold.lossy.planning._SAMPLES", 3)
    monkeypatch.setattr("stepfold.lossy.planning._LEAST_SPEEDUP", 0 if floor == 10 else 99)
    monkeypatch.setattr("stepfold.lossy.search._LEAST_SHARE", 0)
    monkeypatch.setitem(api.warmup.__kwdefaults__, "methods", ["steps"])
    built, search, pictures = {}, None, []
    for name in ("first", "second"):
        words = f"generate {folder}/plain --steps 6 --min-psnr {floor} --cache-dir {tmp_path / name}"
        arguments, worker = make_parser().parse_args(words.split()), cluster.Worker()
        worker.load(Recipe.parse(arguments), Speed.parse(arguments, "onnxruntime"))
        result, report, built = worker.paint(Task(None, 50), built, search, True)
        (stage,), search = report.stages, report.lossy
        assert (stage.builds > 0, stage.reason, bool(search.methods)) == (name == "first", None, floor == 10)
        pictures += result.work.pictures
        monkeypatch.delattr("stepfold.lossy.search.Search.run", raising=False)
    assert same(*pictures)
