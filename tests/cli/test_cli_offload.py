"""Offloading changes where the weights wait, and no pixel."""

import pytest
from commands import model, original, same, stage_rows, stepfold

from stepfold.errors import UsageError

SMALL = "--prompt cat --steps 2 --width 32 --height 32"
CAT = {"prompt": "cat", "num_inference_steps": 2, "width": 32, "height": 32}
KINDS = ["model", "block", "sequential"]


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def way_of(part):
    if any(parameter.is_meta for parameter in part.parameters()):
        return "sequential"
    return "model" if hasattr(part, "_hf_hook") else "block" if hasattr(part, "_diffusers_hook") else None


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "family", ["flux", pytest.param("sdxl", marks=pytest.mark.slow), pytest.param("anima", marks=pytest.mark.slow)]
)
def test_the_denoiser_runs_on_engines(use, capsys, family, kind):
    pipe = use(family)
    expected = original(pipe, 1, **CAT)
    stepfold(f"generate a/b {SMALL} --count 2 --offload {kind}")
    name = "unet" if family == "sdxl" else "transformer"
    _, engine, eager, _ = stage_rows(capsys.readouterr().out)[name]
    assert same("seed-1.png", expected) and way_of(getattr(pipe, name)) == kind and engine and not eager


@pytest.mark.parametrize(("family", "kind"), [*(("anima", kind) for kind in KINDS), ("hunyuan_dit", "sequential")])
def test_a_modular_pipeline_and_layers_that_are_never_called(use, family, kind):
    use(family)
    expected = model(f"a/b {SMALL}").make("cat", 0).pictures[0]
    pipe = use(family)
    assert same(model(f"a/b {SMALL} --offload {kind}").make("cat", 0).pictures[0], expected)
    assert way_of(pipe.transformer) == kind


def test_a_model_that_has_no_such_groups(use):
    use("hunyuan_dit")
    with pytest.raises(UsageError, match="give --offload model"):
        model("a/b --offload block")


@pytest.mark.slow
def test_a_backend_that_cannot_stream_is_not_passed_over_in_silence(use, capsys):
    use("flux")
    stepfold(f"generate a/b {SMALL} --offload block --backend onnxruntime --count 2")
    assert capsys.readouterr().err.count("transformer ran on torch, not onnxruntime") == 1
