import functools

import diffusers
import pytest
from more_pipelines import PIPELINES


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    @functools.cache
    def save(family):
        folder = tmp_path_factory.mktemp(family)
        PIPELINES[family]()[0].save_pretrained(folder)
        return folder

    return save


@pytest.fixture
def family():
    return "sd15"


@pytest.fixture
def folder(saved, family, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return saved(family)


@pytest.fixture
def pipe(folder):
    return diffusers.DiffusionPipeline.from_pretrained(folder)


@pytest.fixture
def use(monkeypatch):
    """Have the command load a tiny pipeline."""

    def build(family):
        pipe = PIPELINES[family]()[0] if isinstance(family, str) else family
        monkeypatch.setattr("stepfold.cli.model.load_pipeline", lambda _: pipe)
        return pipe

    return build


@pytest.fixture
def unaccelerated(monkeypatch):
    monkeypatch.setattr("stepfold.api.accelerate", lambda *_, **__: None)
