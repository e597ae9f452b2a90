"""Files as optimum and other tools write them."""

import copy
import os
import warnings

import numpy as np
import onnx
import pytest
import torch
import transformers
from helpers import error, only, stages
from onnx import numpy_helper, parser
from pipelines import IDS, LAYERS, PIPELINES, image
from test_files import refused, written
from torch import nn

import stepfold

BACKENDS = ["onnxruntime", "openvino"]


def write(path, owner, function, inputs, outputs, free=()):
    """Export with torch's older exporter, as optimum does. `free` are the free dimensions of inputs and outputs."""
    wrapper = nn.Module()
    wrapper.owner, wrapper.forward = owner, function
    axes = {name: {d: f"{name}_{d}" for d in free} for name in (*inputs, *outputs)}
    path.parent.mkdir(exist_ok=True)
    with warnings.catch_warnings(action="ignore"):
        names = {"input_names": list(inputs), "output_names": list(outputs), "dynamic_axes": axes}
        torch.onnx.export(wrapper.eval(), tuple(inputs.values()), path, dynamo=False, **names)
    return path


@pytest.fixture(scope="module")
def vae():
    return PIPELINES["sd15"]()[0].vae


def decoder(folder, vae, free=(0, 2, 3)):
    inputs = {"latent_sample": torch.randn(1, 4, 8, 8)}
    return write(folder / "vae_decoder" / "model.onnx", vae, lambda z: vae.decode(z).sample, inputs, ["sample"], free)


def encoder(folder, vae, output, pick, free=(0, 2, 3)):
    path = folder / "vae_encoder" / "model.onnx"
    return write(path, vae, lambda x: pick(vae.encode(x).latent_dist), {"sample": image(0)}, [output], free)


@pytest.mark.parametrize("free", [(0, 2, 3), (0, 1, 2, 3)], ids=["channels given", "channels free"])
def test_a_folder_with_both_halves_of_a_vae_loads_into_a_pipeline(tmp_path, free):
    pipe, call = PIPELINES["sd15_img2img"]()
    expected = call(pipe, 0)
    with refused('not of `forward`; pass method="decode"'):
        stepfold.load(decoder(tmp_path, pipe.vae, free), like=pipe.vae, method="forward")
    encoder(tmp_path, pipe.vae, "latent_parameters", lambda found: found.parameters, free)
    assert stepfold.load(tmp_path, like=pipe) is pipe
    assert {name: stage.engine_calls for name, stage in stages(pipe).items()} == {"vae.decode": 0, "vae.encode": 0}
    assert error(call(pipe, 0), expected) < 1e-4
    assert {name: stage.engine_calls for name, stage in stages(pipe).items()} == {"vae.decode": 1, "vae.encode": 1}
    (tmp_path / "vae_encoder").rename(tmp_path / "text_encoder_2")
    with refused("has no `text_encoder_2`"):
        stepfold.load(tmp_path, like=pipe)


def test_an_encoder_that_gives_one_sample_is_used_only_on_request(tmp_path, vae):
    path, x = encoder(tmp_path, vae, "latent_sample", lambda found: found.mean + 1), image(1)
    with refused("vae_encoder/model.onnx gives one sample.*check=False"):
        stepfold.load(path, like=vae).encode(x)
    loaded = stepfold.load(path, like=vae, check=False)
    (found,) = loaded.encode(x, return_dict=False)
    assert error(found.sample(), vae.encode(x).latent_dist.mean + 1) < 1e-4 and only(loaded).engine_calls == 1


def test_a_whole_autoencoder_is_not_bypassed_by_its_halves(tmp_path, vae):
    path = write(tmp_path / "whole.onnx", vae, lambda x: vae(x).sample, {"sample": image(0)}, ["out"])
    loaded, z = stepfold.load(path, like=vae), torch.randn(1, 4, 4, 4)
    for module in (loaded, copy.deepcopy(loaded), stepfold.restore(stepfold.accelerate(loaded))):
        with refused('whole.onnx has never run.*method="decode"'):
            module.decode(z)
    assert error(loaded(image(1)).sample, vae(image(1)).sample) < 1e-4 and only(loaded).engine_calls == 1
    for module in (loaded, stepfold.load(path, like=vae, method="forward")):
        assert torch.equal(module.decode(z).sample, vae.decode(z).sample)


class Tower(nn.Linear):
    def forward(self, x):
        return self.features(self.prepare(x)).sum(-1)

    def features(self, x):
        return super().forward(x)

    def prepare(self, x):
        return x - 1


def test_a_call_of_the_method_that_the_file_really_stands_for_is_an_error(tmp_path):
    model, x = Tower(4, 4), torch.randn(2, 4)
    path = write(tmp_path / "features.onnx", model, model.features, {"pixels": x}, ["y"])
    loaded = stepfold.load(path, like=model)
    assert torch.equal(loaded.prepare(x), x - 1)
    with refused('method="features"'):
        loaded.features(x)
    loaded = stepfold.load(path, like=model, method="features")
    assert error(loaded.features(x), model.features(x)) < 1e-5 and only(loaded).engine_calls == 1


def test_a_text_encoders_outputs_go_by_name_in_any_order(tmp_path):
    config = transformers.CLIPTextConfig(**LAYERS | {"num_hidden_layers": 11}, **IDS, projection_dim=16)
    model, ids = transformers.CLIPTextModelWithProjection(config).eval(), torch.tensor([[1, 5, 7, 2]])
    order = sorted(range(12), key=str, reverse=True)

    def flat(ids):
        result = model(ids.long(), output_hidden_states=True)
        return *(result.hidden_states[i] for i in order), result.text_embeds

    names = [*(f"hidden_states.{i}" for i in order), "text_embeds"]
    loaded = stepfold.load(write(tmp_path / "clip.onnx", model, flat, {"input_ids": ids.int()}, names), like=model)
    expected = model(ids, output_hidden_states=True)
    for wrapped in (True, False):
        result = loaded(ids, output_hidden_states=True, output_attentions=False, return_dict=wrapped)
        torch.testing.assert_close((result[0], result[2]), (expected[0], expected[2]), atol=1e-4, rtol=1e-4)
        for use in (lambda x: x.to("cpu"), lambda x: x[0], lambda x: 2 * x, lambda x: torch.cat([ids, x])):
            with refused("clip.onnx gives no `last_hidden_state`"):
                use(result[1])
    assert loaded(ids).hidden_states is None and only(loaded).engine_calls == 3
    with refused("gives no `attentions`"):
        loaded(ids, output_attentions=True)


def product(tmp_path, text, weight, **saving):
    model = parser.parse_model('<ir_version: 10, opset_import: ["": 20]> g (float[n, 32] x) => (float[n, 32] y)' + text)
    model.graph.initializer.extend(numpy_helper.from_array(value, name) for name, value in weight.items())
    onnx.save(model, tmp_path / "product.onnx", **saving)
    return tmp_path / "product.onnx"


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("text", "stored", "passes"),
    [
        ("{ v = Cast<to = 1>(w)  y = MatMul(x, v) }", np.float16, True),
        ("{ h = Cast<to = 10>(w)  v = Cast<to = 1>(h)  y = MatMul(x, v) }", np.float32, True),
        ("{ h = Cast<to = 16>(w)  v = Cast<to = 1>(h)  y = MatMul(x, v) }", np.float32, True),
        ("{ dead = Cast<to = 10>(x)  y = MatMul(x, w) }", np.float32, False),
    ],
)
def test_the_limit_follows_what_the_file_computes_in(tmp_path, backend, text, stored, passes):
    layer, x = nn.Linear(32, 32, bias=False), torch.randn(2, 32)
    weights = {"w": (layer.weight.T * 1.001).numpy().astype(stored), "unused": np.ones(4, np.float16)}
    loaded = stepfold.load(product(tmp_path, text, weights), like=layer, backend=backend)
    if passes:
        assert 1e-4 < error(loaded(x), layer(x)) < 1e-2 and only(loaded).engine_calls == 1
    else:
        with refused("over the limit of 1e-04"):
            loaded(x)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("moved", ["data", "both", "hard"])
def test_external_data_behind_links(tmp_path, backend, moved):
    (folder := tmp_path / "snapshot").mkdir()
    weights = {"odd": np.ones(3, np.int8), "w": np.random.rand(32, 32).astype("f"), "b": np.random.rand(32).astype("f")}
    saving = {"save_as_external_data": True, "location": "data", "size_threshold": 0}
    path, x = product(folder, "{ y = Gemm(x, w, b) }", weights, **saving), torch.randn(2, 32)
    for i, file in enumerate([folder / "data", path][: 1 + (moved == "both")]):
        (tmp_path / str(i)).mkdir()
        blob = file.rename(tmp_path / str(i) / "blob")
        os.link(blob, file) if moved == "hard" else file.symlink_to(f"../{i}/blob")
    module = stepfold.load(path, backend=backend)
    assert [port.name for port in module.inputs] == ["x"]
    assert error(module(x), x @ torch.tensor(weights["w"]) + torch.tensor(weights["b"])) < 1e-5
    del module
    (tmp_path / "0" / "blob").write_bytes(b"short")
    with refused("missing or cut short"):
        stepfold.load(path, backend=backend)


@pytest.mark.parametrize("backend", BACKENDS)
def test_external_data_cannot_be_named_outside_the_folder(tmp_path, backend):
    (folder := tmp_path / "sent").mkdir()
    (tmp_path / "mine").write_bytes(bytes(4096))
    model = onnx.load(written(folder, "g (float[n, 32] x) => (float[n, 32] y) { y = MatMul(x, w) }"))
    weight = model.graph.initializer.add(name="w", data_type=1, dims=[32, 32], data_location=1)
    for name in ("../mine", str(tmp_path / "mine")):
        del weight.external_data[:]
        weight.external_data.add(key="location", value=name)
        (folder / "model.onnx").write_bytes(model.SerializeToString())
        with refused("not in its folder"):
            stepfold.load(folder / "model.onnx", backend=backend)
