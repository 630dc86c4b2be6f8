import json
import re

import pytest
import torch
from safetensors.torch import save_file

from forkq_kernels.checkpoints import hybrid_fp8
from forkq_kernels.checkpoints.headers import INDEX, CheckpointError, TensorInfo

FUSED = {"gate_up_proj": ["gate_proj", "up_proj"], "qkv_proj": ["q_proj", "k_proj", "v_proj"]}


def fp8(name, shape=(256, 384), scale=(2, 3), dtype="F8_E4M3", scale_dtype="F32", leaf="weight_scale_inv"):
    return {f"{name}.weight": TensorInfo(dtype, shape), f"{name}.{leaf}": TensorInfo(scale_dtype, scale)}


def int4(name):
    return {f"{name}.qweight": TensorInfo("I32", (48, 256)), f"{name}.scales": TensorInfo("F16", (3, 256))}


def bf16(name):
    return {f"{name}.weight": TensorInfo("BF16", (256, 384))}


def claimed(checkpoint, *names):
    return [name for name in names if checkpoint.is_block_fp8(name, FUSED)]


def test_a_plain_int4_checkpoint_is_not_hybrid():
    assert hybrid_fp8.find(int4("a") | bf16("b")) is None


def test_names_match_whole():
    checkpoint = hybrid_fp8.find(fp8("model.layers.0.mlp.gate") | fp8("model.layers.1.o") | int4("model.layers.1.o2"))
    names = ["model.layers.0.mlp.gate", "model.layers.0.mlp.gate_up_proj", "draft_model.layers.0.mlp.gate"]
    names += ["model.layers.0.mlp", "model.layers.11.o", "model.layers.1.o2", "1.o", ""]
    assert claimed(checkpoint, *names) == ["model.layers.0.mlp.gate"]


def test_a_base_model_leaves_out_the_first_name():
    assert claimed(hybrid_fp8.find(fp8("model.layers.0.o")), "layers.0.o") == ["layers.0.o"]


def test_only_the_last_part_of_a_name_is_replaced():
    tensors = fp8("indexer.weights_proj") | fp8("gate_up_proj.0.gate_proj") | fp8("gate_up_proj.0.up_proj")
    names = ["indexer.weights_proj", "gate_up_proj.0.gate_up_proj"]
    assert claimed(hybrid_fp8.find(tensors), *names) == names


def test_a_layer_may_be_stored_fused():
    assert claimed(hybrid_fp8.find(fp8("a.qkv_proj")), "a.qkv_proj") == ["a.qkv_proj"]


@pytest.mark.parametrize(
    ("shape", "scale", "block"),
    [((576, 1536), (5, 12), 128), ((576, 100), (9, 2), 64), ((64, 128), (1, 1), 128), ((200, 200), (1, 1), 256)],
)
def test_block_size_comes_from_ceilings(shape, scale, block):
    checkpoint = hybrid_fp8.find(fp8("a", shape, scale))
    assert checkpoint.block == block and claimed(checkpoint, "a")


def test_the_layer_that_disagrees_on_the_block_size_is_the_one_named():
    checkpoint = hybrid_fp8.find(fp8("a", scale=(4, 6)) | fp8("b") | fp8("c"))
    assert claimed(checkpoint, "b", "c") == ["b", "c"]
    with pytest.raises(CheckpointError, match=r"a\.weight_scale_inv is \[4, 6\].*128 × 128 needs \[2, 3\]"):
        claimed(checkpoint, "a")


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        (fp8("m.gate_proj") | int4("m.up_proj"), "m.gate_proj.weight is block FP8 and m.up_proj.qweight is not"),
        (bf16("m.gate_proj") | fp8("m.up_proj"), "m.up_proj.weight is block FP8 and m.gate_proj.weight is not"),
        (fp8("m.gate_proj", (64, 384), (1, 3)) | fp8("m.up_proj"), "m.gate_proj.weight has 64 rows"),
        (fp8("m.gate_up_proj") | int4("m.gate_up_proj"), "m.gate_up_proj.qweight lies beside"),
        (fp8("m.gate_up_proj", dtype="BF16"), "m.gate_up_proj.weight has block scales"),
        (fp8("m.gate_up_proj", dtype="F8_E5M2"), "not F8_E5M2 [256, 384]"),
        (fp8("m.gate_up_proj", (2, 256, 384)), "not F8_E4M3 [2, 256, 384]"),
        (fp8("m.gate_up_proj", scale_dtype="U8"), "m.gate_up_proj.weight_scale_inv is U8"),
        (fp8("m.gate_up_proj", scale=(256, 1)), "m.gate_up_proj.weight_scale_inv is [256, 1]"),
        (fp8("m.gate_up_proj", scale=(2, 6)), "one square block size"),
        ({"m.up_proj.weight_scale_inv": TensorInfo("F32", (2, 3))}, "has no m.up_proj.weight beside it"),
    ],
)
def test_refuses_an_inconsistent_layer_by_name_but_only_if_it_is_built(tensors, message):
    checkpoint = hybrid_fp8.find(tensors | fp8("good") | fp8("also_good"))
    assert claimed(checkpoint, "good") == ["good"]
    with pytest.raises(CheckpointError, match=re.escape(message)):
        claimed(checkpoint, "m.gate_up_proj")


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        (fp8("m.up_proj", scale=(), leaf="weight_scale"), "m.up_proj.weight_scale marks per-tensor or per-channel"),
        (fp8("m.up_proj", scale=(256, 1), leaf="weight_scale"), "m.up_proj.weight_scale marks"),
        ({"m.up_proj.weight": TensorInfo("F8_E4M3", (4, 4))}, "m.up_proj.weight_scale_inv is missing"),
    ],
)
def test_other_fp8_is_left_to_the_engine_and_refused_if_that_has_no_method_for_it(tensors, message):
    checkpoint = hybrid_fp8.find(tensors)
    assert not claimed(checkpoint, "m.gate_up_proj") and not checkpoint.block_scaled
    with pytest.raises(CheckpointError, match=re.escape(message)):
        checkpoint.refuse_fp8("m.gate_up_proj", FUSED)


def test_refuses_fp8_experts_but_not_their_neighbours():
    checkpoint = hybrid_fp8.find(fp8("0.experts_shared.up") | int4("0.experts.0.up") | fp8("1.experts.7.up"))
    checkpoint.refuse_fp8("0.experts", FUSED, experts=True)
    with pytest.raises(CheckpointError, match=r"1\.experts\.7\.up\.weight is block FP8, but 1\.experts is not"):
        checkpoint.refuse_fp8("1.experts", FUSED, experts=True)


def test_renaming_sees_tensor_names_and_errors_keep_the_checkpoints():
    def rename(names):
        return {re.sub(r"^(old|odd)\.", r"new.\1.", name): value for name, value in names.items()}

    checkpoint = hybrid_fp8.find(fp8("old") | fp8("odd", dtype="F16")).renamed(rename)
    assert claimed(checkpoint, "old", "new.old") == ["new.old"]
    with pytest.raises(CheckpointError, match=r"^odd\.weight"):
        claimed(checkpoint, "new.odd")


def test_a_damaged_folder_is_refused_only_if_it_holds_fp8(tmp_path):
    save_file({"a.weight": torch.zeros(4, 4)}, tmp_path / "1.safetensors")
    save_file({"a.weight": torch.zeros(4, 4).half()}, tmp_path / "2.safetensors")
    assert hybrid_fp8.read(tmp_path) is None
    save_file({"a.weight": torch.zeros(4, 4, dtype=torch.float8_e4m3fn)}, tmp_path / "2.safetensors")
    with pytest.raises(CheckpointError, match=r"a\.weight is F32 .* but F8_E4M3"):
        hybrid_fp8.read(tmp_path)
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": {"a.weight": "2.safetensors"}}))
    assert hybrid_fp8.read(tmp_path).layers["a"].fp8
