import importlib

import fake_comfyui as comfy
import pytest


@pytest.fixture
def nodes(monkeypatch, tmp_path):
    comfy.install(monkeypatch, tmp_path)
    return importlib.import_module("stepfold.adapters.comfyui.nodes")
