"""`export`, and `load` of our own files and other people's."""

import json
import shutil

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from helpers import ROOT, Denoiser, error, pair, sample, slow, stages
from huggingface_hub import hf_hub_download
from onnx import parser
from pipelines import PIPELINES
from torch import nn

import stepfold
from stepfold.backends import onnx_file
from stepfold.cli import main
from stepfold.files.manifest import FORMAT


def refused(message):
    return pytest.raises(stepfold.StepfoldError, match=message)


def written(tmp_path, text):
    onnx.save(parser.parse_model('<ir_version: 10, opset_import: ["": 20]>' + text), tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


def foreign(tmp_path, module, inputs, **options):
    """Export without stepfold: by default with torch's older exporter, as most files in the wild were."""

    class Flat(nn.Module):
        def __init__(self):
            super().__init__()
            self.module = module

        def forward(self, *tensors):
            return options.get("call", self.module)(**dict(zip(inputs, tensors, strict=True)))

    path = tmp_path / "foreign.onnx"
    settings = {"input_names": list(inputs), "dynamo": options.get("dynamo", False)}
    torch.onnx.export(Flat().eval(), tuple(inputs.values()), path, **settings)
    return path


@pytest.mark.filterwarnings("error:.*is (not )?written")
@pytest.mark.parametrize("family", ["sd15_controlnet", slow("anima")])
def test_an_exported_folder_moves_and_loads_back(family, tmp_path):
    (pipe, call), (fresh, _) = PIPELINES[family](), PIPELINES[family]()
    expected = [call(fresh, seed) for seed in (5, 10)]
    call(stepfold.accelerate(pipe, progress=False), 0)
    paths = stepfold.export(pipe, tmp_path / "first")
    assert {path.name for path in paths} == {f"{name}.onnx" for name in stages(pipe)}
    moved = shutil.move(tmp_path / "first", tmp_path / "moved déjà")
    assert stepfold.load(moved, like=fresh) is fresh
    for seed, result in zip((5, 10), expected, strict=True):
        assert error(call(fresh, seed), result) < 1e-4
    assert stages(fresh).keys() == stages(pipe).keys()
    assert all(stage.backend == "file" and stage.engine_calls for stage in stages(fresh).values())


@pytest.mark.slow
def test_the_command_writes_dynamic_files_that_plain_onnxruntime_runs(tmp_path):
    pipe, _ = PIPELINES["sd15"]()
    pipe.save_pretrained(tmp_path / "model")
    assert (
        main(["export", str(tmp_path / "model"), "--prompt", "fox", "--out", str(tmp_path / "out"), "--dynamic"]) == 0
    )
    inputs = {
        "sample": torch.randn(3, 4, 8, 12),
        "timestep": torch.tensor(7),
        "encoder_hidden_states": torch.randn(3, 5, 16),
    }
    session = onnxruntime.InferenceSession(tmp_path / "out" / "unet.onnx")
    (output,) = session.run(["output_0"], {name: tensor.numpy() for name, tensor in inputs.items()})
    assert error(torch.from_numpy(output), pipe.unet(**inputs).sample) < 1e-4
    for batch in (1, 2):
        z = torch.randn(batch, 4, 6, 10)
        assert error(stepfold.load(tmp_path / "out" / "vae.decode.onnx")(z), pipe.vae.decode(z).sample) < 1e-4
    with refused(r"does not hold for `sample` = \(3, 4, 15, 17\)"):
        stepfold.load(tmp_path / "out" / "unet.onnx")(**inputs | {"sample": torch.randn(3, 4, 15, 17)})


@pytest.fixture
def exported(tmp_path):
    fast, reference = pair(Denoiser())
    sample(fast, 0)
    stepfold.export(fast, tmp_path / "out")
    return fast, reference, tmp_path / "out"


def test_a_failed_export_leaves_the_earlier_one_whole(exported):
    fast, _, folder = exported
    (folder / "notes.txt").write_text("mine")
    before = {path.name: path.read_bytes() for path in folder.iterdir()}
    kept = []
    fast.out.register_forward_hook(lambda _, args, result: kept.append(result))
    with refused("Denoiser cannot be exported: it keeps tensors for later"):
        stepfold.export(fast, folder)
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == before
    with refused("run one request"):
        stepfold.export(stepfold.accelerate(Denoiser()), folder)


def test_a_model_too_large_for_one_file_moves_with_its_data(exported, tmp_path, monkeypatch):
    fast, reference, _ = exported
    monkeypatch.setattr(onnx_file, "MAX_INLINE_MODEL", 1000)
    stepfold.export(fast, tmp_path / "large")
    moved = shutil.move(tmp_path / "large", tmp_path / "elsewhere")
    assert error(sample(stepfold.load(moved, like=reference), 1), sample(reference, 1)) < 1e-5
    (moved / "Denoiser.onnx.data").unlink()
    with refused("external data is missing"):
        stepfold.load(moved / "Denoiser.onnx")


def test_format_1_still_opens():
    folder = ROOT / "tests" / "exports" / "format-1"
    x = torch.arange(6.0).view(3, 2)
    assert torch.equal(stepfold.load(folder / "Scale.onnx")(x, 0.5), x * torch.tensor([2.0, 3.0]) * 0.5)
    with refused("does not hold for `gain` = -1"):
        stepfold.load(folder / "Scale.onnx")(x, -1.0)


def test_a_manifest_from_the_future_or_a_damaged_one(exported):
    path = exported[2] / "stepfold.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": FORMAT + 1}))
    with refused("upgrade"):
        stepfold.load(exported[2] / "Denoiser.onnx")
    path.write_text("{")
    with refused("damaged"):
        stepfold.load(exported[2] / "Denoiser.onnx")


@pytest.mark.parametrize(
    "name", ["../out/Denoiser.onnx", "{}/Denoiser.onnx", "..\\out\\Denoiser.onnx", "C:x.onnx", ".."]
)
def test_a_manifest_cannot_name_a_file_outside_its_folder(exported, name):
    _, reference, folder = exported
    sent = shutil.copytree(folder, folder.parent / "sent")
    content = json.loads((sent / "stepfold.json").read_text())
    content["stages"]["Denoiser"]["file"] = name.format(folder)
    (sent / "stepfold.json").write_text(json.dumps(content))
    with refused("not a file in its folder"):
        stepfold.load(sent, like=reference)


def test_a_folder_of_links_into_a_download_cache_loads(exported):
    _, reference, folder = exported
    (snapshot := folder.parent / "snapshot").mkdir()
    for i, path in enumerate(list(folder.iterdir())):
        (snapshot / path.name).symlink_to(path.rename(folder / f"blob{i}"))
    assert error(sample(stepfold.load(snapshot, like=reference), 1), sample(reference, 1)) < 1e-5


def test_like_is_compared_with_the_file_again_when_its_weights_change(exported):
    _, reference, folder = exported
    loaded = stepfold.load(folder / "Denoiser.onnx", like=reference)
    assert type(loaded) is Denoiser and loaded.out is reference.out
    before = sample(loaded, 1)
    with refused("cannot take `scale`.*Its inputs are x: float32"):
        loaded(torch.randn(2, 6, 16), torch.tensor(1), torch.randn(2, 5, 16), scale=2.0)
    reference.out.weight.data.mul_(2)
    with refused("does not match.*check=False"):
        sample(loaded, 1)
    assert torch.equal(sample(stepfold.load(folder / "Denoiser.onnx", like=reference, check=False), 1), before)
    assert torch.equal(sample(stepfold.load(folder / "Denoiser.onnx", like=reference.to("meta")), 1), before)


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
def test_several_outputs_of_odd_kinds(tmp_path, backend):
    graph = """g (float[N] x, float k) => (int64[1, M] where, float total, bool[N] positive) {
        scaled = Mul(x, k)  where = NonZero(scaled)
        total = ReduceSum<keepdims = 0>(scaled)  positive = Greater(x, k) }"""
    module = stepfold.load(written(tmp_path, graph), backend=backend)
    inputs = [torch.tensor([0.0, 3, 0, 1, 5, 7])[::2], torch.zeros(2), torch.zeros(0)]
    for (where, total, positive), x in zip([module(x, k=2) for x in inputs], inputs, strict=True):
        assert torch.equal(where, x.nonzero().t()) and torch.equal(total, x.sum() * 2) and torch.equal(positive, x > 2)


def test_bfloat16_optional_inputs_names_defaults_and_ignored_arguments(tmp_path):
    graph = """g (bfloat16[N] x, int32[N] n, float[1] bias) => (bfloat16[N] y) <float[1] bias = {10}> {
        a = Cast<to = 1>(x)  b = Cast<to = 1>(n)  c = Sum(a, b, bias)  y = Cast<to = 16>(c) }"""
    options = {"names": {"hidden": "x"}, "defaults": {"n": lambda fed: torch.ones_like(fed["x"])}, "ignore": "debug"}
    module, x = stepfold.load(written(tmp_path, graph), **options), torch.tensor([1.0, 2.0])
    assert module(x, bias=torch.zeros(1)).tolist() == [2, 3]
    assert module(hidden=x, debug=True).tolist() == [12, 13]
    assert module(x, torch.tensor([4, 5])).dtype == torch.bfloat16
    for arguments, message in (
        ({"x": x, "mask": x}, r"cannot take `mask`.*x: bfloat16\[N\]; n: int32\[N\]; bias: float32\[1\] \(optional\)"),
        ({"n": x}, "`x` is missing"),
        ({"x": x[None]}, r"`x` has shape \(1, 2\)"),
        ({"x": x, "n": x / 3}, "`n` has dtype torch.float32"),
        ({"x": "text"}, "`x` is a str"),
        ({"x": x, "n": torch.ones(3)}, "failed on these inputs"),
    ):
        with refused(message):
            module(**arguments)
    with torch.enable_grad(), refused("no gradients"):
        module(x.requires_grad_())


def test_files_that_are_not_models(exported, tmp_path):
    whole = (exported[2] / "Denoiser.onnx").read_bytes()
    for content in (whole[: len(whole) // 2], b"PK\x03\x04 a zip file", b""):
        (tmp_path / "bad.onnx").write_bytes(content)
        with refused("truncated, or is not an ONNX model"):
            stepfold.load(tmp_path / "bad.onnx")
    with refused("there is no file"):
        stepfold.load(tmp_path / "absent.onnx")
    with refused("cannot run on inductor"):
        stepfold.load(exported[2] / "Denoiser.onnx", backend="inductor")


class Step(Denoiser):
    def forward(self, hidden_states, encoder_hidden_states, timestep=None, encoder_attention_mask=None):
        return super().forward(hidden_states, timestep[:, None, None], encoder_hidden_states)


def test_a_half_precision_dit_step_in_a_single_precision_policy(tmp_path):
    model = Step().eval()
    inputs = {
        "hidden_states": torch.randn(1, 18, 16),
        "encoder_hidden_states": torch.randn(1, 9, 16),
        "timestep": torch.tensor([3]),
    }
    half = Step().half()
    half.load_state_dict(model.state_dict())
    half.frequencies = model.frequencies.half()
    path = foreign(tmp_path, half, {k: v.half() if v.is_floating_point() else v for k, v in inputs.items()})
    with refused("cannot take `encoder_attention_mask`"):
        stepfold.load(path, like=model)(**inputs, encoder_attention_mask=torch.ones(1, 9))
    loaded = stepfold.load(path, like=model, ignore="encoder_attention_mask")
    assert 0 < error(loaded(**inputs, encoder_attention_mask=torch.ones(1, 9)), model(**inputs)) < 1e-2


def test_animas_adapter_with_optional_masks_of_either_rank(tmp_path):
    adapter = PIPELINES["anima"]()[0].text_conditioner
    inputs = {"source_hidden_states": torch.randn(1, 6, 16), "target_input_ids": torch.randint(20, (1, 5))}
    masks = {
        "target_attention_mask": torch.ones(1, 5, dtype=torch.long),
        "source_attention_mask": torch.ones(1, 6, dtype=torch.long),
    }
    path = foreign(tmp_path, adapter, inputs | masks, dynamo=True)
    loaded = stepfold.load(path, like=adapter, defaults=masks)
    assert error(loaded(**inputs), adapter(**inputs)) < 1e-5
    mask = torch.tensor([[1, 1, 1, 1, 0, 0]])
    expected = adapter(**inputs, source_attention_mask=mask)
    for given in (mask, mask.bool()[:, None, None]):
        assert error(stepfold.load(path, defaults=masks)(**inputs, source_attention_mask=given), expected) < 1e-5


def test_hunyuans_ten_inputs_in_its_pipeline(tmp_path):
    (pipe, call), seen = PIPELINES["hunyuan_dit"](), {}
    model = pipe.transformer
    handle = model.register_forward_pre_hook(
        lambda _, args, kwargs: seen.update(x=args[0], t=args[1], **kwargs), with_kwargs=True
    )
    expected = call(pipe, 1)
    handle.remove()
    (cos, sin), _ = seen.pop("image_rotary_emb"), seen.pop("return_dict")
    inputs = seen | {"cos": cos, "sin": sin}
    assert len(inputs) == 10
    path = foreign(
        tmp_path,
        model,
        inputs,
        call=lambda x, t, cos, sin, **rest: model(x, t, image_rotary_emb=(cos, sin), **rest).sample,
    )
    names = {"hidden_states": "x", "timestep": "t", "image_rotary_emb.0": "cos", "image_rotary_emb.1": "sin"}
    optional = {name: inputs.pop(name) for name in ("image_meta_size", "style")}
    pipe.transformer = stepfold.load(path, like=model, names=names)
    assert error(call(pipe, 1), expected) < 1e-4
    assert stages(pipe)["transformer"].engine_calls == 4
    assert torch.equal(stepfold.load(path, defaults=optional)(**inputs), stepfold.load(path)(**inputs, **optional))


def test_minilm_and_a_piper_voice_match_onnxruntime():
    ids = torch.randint(5, 100, (2, 13))
    minilm = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "token_type_ids": torch.zeros_like(ids)}
    piper = {"input": ids[:1], "input_lengths": torch.tensor([13]), "scales": torch.tensor([0.0, 1.0, 0.0])}
    for repository, name, inputs in (
        ("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx", minilm),
        ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx", piper),
    ):
        path = hf_hub_download(repository, name)
        (expected,) = onnxruntime.InferenceSession(path).run(None, {key: x.numpy() for key, x in inputs.items()})
        np.testing.assert_allclose(stepfold.load(path)(**inputs).numpy(), expected, atol=1e-4)
