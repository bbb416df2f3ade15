import json
import shutil
from pathlib import Path

import pytest

from opforge.readers.paddle.messages import ProgramMessage

DATA = Path(__file__).parents[1] / "data"


@pytest.fixture
def copy_model(tmp_path):
    """Copies a folder of tests/data, such as "models/legacy_crnn", to where it can be changed."""
    return lambda name: Path(shutil.copytree(DATA / name, tmp_path / Path(name).name))


@pytest.fixture
def edited(copy_model):
    """A copy of a model after `edit(block)`: a protobuf block for a legacy program, or a PIR program's list of ops."""

    def make(name, edit):
        folder = copy_model(name)
        path = folder / "model.json"
        if path.exists():
            document = json.loads(path.read_text())
            edit(document["program"]["regions"][0]["blocks"][0]["ops"])
            path.write_text(json.dumps(document))
        else:
            path = next(file for file in folder.iterdir() if file.name in ("model.pdmodel", "__model__"))
            message = ProgramMessage.FromString(path.read_bytes())
            edit(message.blocks[0])
            path.write_bytes(message.SerializeToString())
        return folder

    return make
