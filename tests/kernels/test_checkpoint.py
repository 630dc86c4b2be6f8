import json

import pytest
import torch
from safetensors.torch import save_file

from forkq_kernels.checkpoints.headers import INDEX, CheckpointError, TensorInfo, read_headers


def test_reads_every_file_without_an_index(tmp_path):
    save_file({"a": torch.zeros(2, 3, dtype=torch.float8_e4m3fn)}, tmp_path / "1.safetensors", {"format": "pt"})
    save_file({"b": torch.tensor(7, dtype=torch.int32)}, tmp_path / "2.safetensors")
    assert read_headers(tmp_path) == {"a": TensorInfo("F8_E4M3", (2, 3)), "b": TensorInfo("I32", ())}


def test_reads_only_the_files_that_the_index_lists(tmp_path):
    save_file({"a": torch.zeros(2), "unlisted": torch.zeros(1)}, tmp_path / "1.safetensors")
    save_file({"a": torch.zeros(5)}, tmp_path / "old.safetensors")
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": {"a": "1.safetensors"}}))
    assert read_headers(tmp_path) == {"a": TensorInfo("F32", (2,)), "unlisted": TensorInfo("F32", (1,))}


def test_a_folder_without_safetensors_is_empty(tmp_path):
    assert read_headers(tmp_path) == {}


def test_refuses_two_different_tensors_of_one_name(tmp_path):
    save_file({"a": torch.zeros(2)}, tmp_path / "1.safetensors")
    save_file({"a": torch.zeros(2).half()}, tmp_path / "2.safetensors")
    with pytest.raises(CheckpointError, match=r"a is F32 \[2\] in 1.safetensors but F16 \[2\] in 2.safetensors"):
        read_headers(tmp_path)


@pytest.mark.parametrize(
    "content",
    [b"", b"version https://git-lfs", b"\x20\0\0\0\0\0\0\0{", b"\2\0\0\0\0\0\0\0[]", b'\7\0\0\0\0\0\0\0{"a":1}'],
)
def test_names_a_damaged_file(tmp_path, content):
    (tmp_path / "bad.safetensors").write_bytes(content)
    with pytest.raises(CheckpointError, match=r"bad\.safetensors is not a readable"):
        read_headers(tmp_path)


@pytest.mark.parametrize(("index", "named"), [("{}", INDEX), ('{"weight_map": {"a": "gone.safetensors"}}', "gone")])
def test_names_a_damaged_index(tmp_path, index, named):
    (tmp_path / INDEX).write_text(index)
    with pytest.raises(CheckpointError, match=named):
        read_headers(tmp_path)


def test_names_a_file_that_ends_early(tmp_path):
    save_file({"a": torch.zeros(8)}, path := tmp_path / "cut.safetensors")
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(CheckpointError, match=r"cut\.safetensors .*it ends after \d+ of \d+ bytes"):
        read_headers(tmp_path)
