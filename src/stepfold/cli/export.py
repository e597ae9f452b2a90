"""`stepfold export`: perform one request, then write each stage that it called."""

import argparse

from stepfold import api
from stepfold.cli.model import Model


def run(arguments: argparse.Namespace) -> None:
    arguments.steps = arguments.steps or 2
    model = Model(arguments)
    api.accelerate(model.pipe, backend="torch", cache_dir=arguments.cache_dir, memory="low", progress=True)
    model.request(0)
    for path in api.export(model.pipe, arguments.out, format=arguments.format, dynamic=arguments.dynamic):
        print(path)
