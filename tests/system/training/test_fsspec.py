"""pandas, pyarrow and PyTorch read through ckpt://."""

import fsspec
import numpy
import pandas
import pytest
import torch

from ckptserver import Unavailable
from tests.support.manual import blocks
from tests.support.trees import MIB

pytestmark = pytest.mark.slow

TABLE = pandas.DataFrame(numpy.random.default_rng(0).random((200_000, 8)), columns=[*"abcdefgh"])


@pytest.fixture
def stored(server, client, tmp_path, monkeypatch):
    (folder := tmp_path / "work").mkdir()
    torch.save({"weight": torch.arange(MIB), "step": 7}, folder / "model.pt")
    TABLE.to_parquet(folder / "metrics.parquet")
    TABLE[:100].assign(fold=[0, 1] * 50).to_parquet(folder / "folds", partition_cols=["fold"])
    client.store("train", f"{folder}/.", pin="best")
    for name, value in server.env().items():
        monkeypatch.setenv(name, value)
    return f"ckpt://{server.address}/alice/train/-"


def test_torch_loads_and_pandas_reads_a_file_a_folder_or_one_column(server, stored):
    column = pandas.read_parquet(f"{stored}/latest/metrics.parquet", columns=["c"])
    assert column.equals(TABLE[["c"]])
    assert server.transfers(2)[-1]["bytes"] < TABLE.memory_usage().sum() / 2
    assert pandas.read_parquet(f"{stored}/1/metrics.parquet").equals(TABLE)
    assert sorted(pandas.read_parquet(f"{stored}/latest/folds")["a"]) == sorted(TABLE["a"][:100])
    with fsspec.open(f"{stored}/best/model.pt") as file:
        assert torch.load(file)["weight"].equal(torch.arange(MIB))


def test_pandas_tells_an_outage_from_a_missing_file(server, stored):
    with pytest.raises(FileNotFoundError):
        pandas.read_parquet(f"{stored}/latest/none.parquet")
    server.stop()
    for read in (pandas.read_parquet, pandas.read_csv):
        with pytest.raises(Unavailable):
            read(f"{stored}/latest/folds", storage_options={"timeout": 0})


def test_the_guides_examples_run(server, stored, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for example in blocks("jobs/sharing", "python"):
        exec(example.replace("node7:5650", server.address), {})
    assert (tmp_path / "copy/model.pt").read_bytes() == (tmp_path / "work/model.pt").read_bytes()
