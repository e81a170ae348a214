import pickle

import pytest

from tvm_mrcnn import checkpoints


@pytest.fixture
def load(tmp_path):
    """load(content, config=TEXT, suffix=...) pickles `content`, writes the config beside it and loads both."""

    def run(content, config=None, suffix=".yaml", **options):
        weights, config_file = tmp_path / "model.pkl", tmp_path / f"config{suffix}"
        weights.write_bytes(pickle.dumps(content))
        if config is not None:
            config_file.write_text(config)
        return checkpoints.load(weights, None if config is None else config_file, **options)

    return run
