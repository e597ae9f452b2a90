"""Installing stepfold leaves an environment whole, and a missing or unfit runtime gives a remedy that does too."""

import re
import sys
import tomllib
from types import SimpleNamespace

import pytest
import torch
from commands import stepfold as command
from helpers import ROOT, agree, only, pair, python
from packaging.requirements import Requirement
from test_layers import FILES, imported
from torch import nn

import stepfold
from stepfold import backends, dynamo
from stepfold.backends.ort import bindings
from stepfold.backends.trt import bindings as trt_bindings
from stepfold.errors import UnavailableError

SETTINGS = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
PROJECT = SETTINGS["project"]
EXTRAS = PROJECT["optional-dependencies"]
CPU, GPU, DIRECTML = "onnxruntime", "onnxruntime-gpu", "onnxruntime-directml"


def brought_by(lines):
    for item in map(Requirement, lines):
        if item.name == "stepfold":
            yield from (name for extra in item.extras for name in brought_by(EXTRAS[extra]))
        else:
            yield item.name


def test_only_those_who_ask_get_onnxruntime():
    lists = EXTRAS | {"core": PROJECT["dependencies"]}
    bringing = {name for name, lines in lists.items() if {CPU, GPU} & {*brought_by(lines)}}
    assert bringing == {CPU, GPU, "bench", "test", "dev"}


def test_comfyui_gets_every_dependency_but_torch():
    lines = (ROOT / "requirements.txt").read_text().splitlines()[1:]
    assert list(brought_by(lines)) == [name for name in brought_by(PROJECT["dependencies"]) if name != "torch"]


def test_comfyuis_registry_finds_the_version_without_running_anything():
    source = (ROOT / SETTINGS["tool"]["comfy"]["version"]["path"]).read_text("utf-8")
    assert re.findall(r'^__version__ = "(\d+\.\d+\.\d+)"$', source, re.MULTILINE) == [stepfold.__version__]


def test_whatever_is_imported_is_declared():
    declared = {*brought_by([*PROJECT["dependencies"], *EXTRAS["cli"], *EXTRAS["ray"]])}
    with_torch, with_comfyui = {"functorch", "triton"}, {"comfy", "folder_paths"}
    used = {name[0] for path in FILES for name in imported(path)} - sys.stdlib_module_names - with_torch - with_comfyui
    wheels = {"PIL": "pillow", "yaml": "pyyaml"}
    assert {wheels.get(name, name.replace("_", "-")) for name in used} - declared == {"stepfold"}


def test_the_floors_in_the_code_are_those_of_the_extras():
    for name, floor in ((CPU, bindings.FLOOR), (GPU, bindings.FLOOR), ("tensorrt", trt_bindings.FLOOR)):
        assert EXTRAS[name] == [f"{name}>={floor}"]


def test_without_onnxruntime_the_rest_works_and_what_needs_it_says_so(tmp_path):
    printed = python(f"""
import contextlib, io, os, pathlib, sys
sys.modules["onnxruntime"] = None
os.chdir({str(tmp_path)!r})
import fake_comfyui, pytest, torch, stepfold
fake_comfyui.install(pytest.MonkeyPatch(), pathlib.Path())
from helpers import Denoiser, only, sample
from stepfold import cli, dynamo
from stepfold.adapters.comfyui import accelerator, nodes
from stepfold.backends.ort import bindings
bindings.wheels = dict
torch.set_grad_enabled(False)

model = stepfold.accelerate(Denoiser().eval(), backend="torch", strict=True)
stepfold.warmup(model, lambda seed: sample(model, seed))
assert only(model).engine_calls
layer, x = torch.nn.Linear(2, 2), torch.ones(2)
torch.testing.assert_close(torch.compile(layer, backend="stepfold", options=dict(strict=True))(x), layer(x))
assert [stage.backend for stage in dynamo.report().stages] == ["torch"]
torch._dynamo.reset()

os.mkdir("model")
open("model.onnx", "w").close()
with open("model/model_index.json", "w") as index:  # It has no weights, so it must never be loaded.
    index.write('{{"_class_name": "DDIMPipeline"}}')
for attempt in (
    lambda: stepfold.accelerate(layer, backend="onnxruntime"),
    lambda: stepfold.export(model, "exported"),
    lambda: stepfold.load("model.onnx"),
    lambda: accelerator.Accelerator(None, accelerator.Settings(file=pathlib.Path("model.onnx")), x.device),
    lambda: torch.compile(layer, backend="onnxrt")(x),
):
    try:
        attempt()
    except Exception as error:
        print(getattr(error, "inner_exception", error))
assert not os.path.exists("exported")
for words in ("export", "generate --backend onnxruntime", "bench --backend onnxruntime"):
    with contextlib.redirect_stderr(io.StringIO()) as said:  # Other libraries speak as they are imported.
        assert cli.main([*words.split(), "model", "--out", "out"]) == 1
    print(said.getvalue().splitlines()[-1])
""")
    line = "ONNX Runtime is not installed; run `pip install onnxruntime`"
    assert printed.splitlines() == [line] * 5 + [f"stepfold: {line}"] * 3


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Return a function that puts wheels, and the package that they leave, in front of the real ones."""

    def install(names, **package):
        for name in names:
            folder = tmp_path / f"{name.replace('-', '_')}-1.0.dist-info"
            folder.mkdir()
            (folder / "METADATA").write_text(f"Name: {name}\nVersion: 1.0\n")
            (folder / "RECORD").write_text(f"{name.replace('-ext', '_ext').partition('-')[0]}/__init__.py,,\n")
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.setitem(sys.modules, CPU, SimpleNamespace(get_available_providers=list, **package))

    return install


def swap(old, new):
    return f"run `pip uninstall -y {old}`, then `pip install {new}`"


@pytest.mark.parametrize(
    ("names", "version", "providers", "ending"),
    [
        ([CPU], "1.26.0", "cuda", f"no CUDAExecutionProvider; {swap(CPU, GPU)}"),
        ([CPU, GPU], "1.26.0", "cuda", f"no CUDAExecutionProvider; {swap(f'{CPU} {GPU}', GPU)}"),
        ([DIRECTML, "onnxruntime-extensions"], "1.26.0", "cuda", swap(DIRECTML, GPU)),
        ([GPU], None, (), f"'__version__'); {swap(GPU, GPU)}"),
        ([CPU], "1.9.0", (), f"1.9.0 is older than 1.26; {swap(CPU, CPU)}"),
        ([CPU], "1.25.1", "cuda", swap(CPU, GPU)),
        ([GPU], "1.25.1", (), swap(GPU, GPU)),
        ([DIRECTML], "1.24.4", (), f"upgrade {DIRECTML} if you can, or {swap(DIRECTML, CPU)}"),
    ],
)
def test_each_remedy_leaves_one_whole_wheel(install, names, version, providers, ending):
    install(names, **({"__version__": version} if version else {}))
    with pytest.raises(stepfold.StepfoldError) as caught:
        stepfold.accelerate(nn.Linear(2, 2), backend="onnxruntime", providers=providers)
    assert str(caught.value).endswith(ending)


@pytest.mark.parametrize("names", [[GPU], [CPU, DIRECTML]])
def test_doctor_notices_two_wheels(install, names, capsys, monkeypatch):
    install(names, __version__="1.26.0")
    monkeypatch.setattr(backends, "NAMES", ("torch",))
    command("doctor --quick")
    assert (f"each other's files; {swap(f'{CPU} {DIRECTML}', DIRECTML)}" in capsys.readouterr().out) == (len(names) > 1)


def test_auto_follows_a_runtime_that_comes_and_goes(monkeypatch):
    """Each model is new, so all that they share is the store."""

    def run(version):
        monkeypatch.setattr("onnxruntime.__version__", version)
        fast, reference = pair(nn.Linear(8, 8))
        for x in torch.randn(6, 2, 8):
            agree(fast, reference, lambda model, x=x: model(x))
        return only(fast)

    def worthwhile(route, horizon):
        return iter([(0, CPU)] * (CPU not in route.choices[0].trials))

    monkeypatch.setattr("stepfold.runtime.trials.worthwhile", worthwhile)
    monkeypatch.setattr("stepfold.runtime.trials.race", lambda *_: (2.0, 1.0))
    for version, backend in (("1.25.1", "torch"), ("1.26.0", CPU), ("1.25.1", "torch")):
        stage = run(version)
        assert stage.backend == backend
        assert ("older than 1.26" in stage.trials[f"step: {CPU}"]) == (backend == "torch")


def test_torch_compile_passes_over_an_old_runtime(monkeypatch):
    monkeypatch.setattr("onnxruntime.__version__", "1.25.1")
    torch._dynamo.reset()
    layer, x = nn.Linear(2, 2), torch.ones(2)
    torch.testing.assert_close(torch.compile(layer, backend="stepfold", options={"strict": True})(x), layer(x))
    assert dynamo.report().stages[-1].backend == "torch"


@pytest.mark.retreats
def test_torch_compile_leaves_a_runtime_that_lacks_its_libraries(monkeypatch):
    def load(*_):
        raise UnavailableError("CUDAExecutionProvider did not load")

    monkeypatch.setattr("stepfold.backends.ort.load", load)
    torch._dynamo.reset()
    layer = nn.Linear(2, 2)
    fast = torch.compile(layer, backend="stepfold", options={"strict": True})
    for x in torch.randn(4, 2):
        torch.testing.assert_close(fast(x), layer(x))
    stage = dynamo.report().stages[-1]
    assert stage.backend == "torch" and "did not load" in stage.retreats[-1]


def test_an_old_tensorrt_is_named(monkeypatch):
    monkeypatch.setattr(trt_bindings, "find_spec", bool)
    monkeypatch.setitem(sys.modules, "tensorrt", SimpleNamespace(__version__="10.1.0"))
    with pytest.raises(stepfold.StepfoldError, match=r'10\.1\.0 is older than 10\.2; run `pip install "tensorrt>='):
        trt_bindings.library.__wrapped__()
