"""EXL3 without Triton: decoding, reading headers, and cutting shards."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from bench.exl3_weights import random_layer
from forkq_kernels.checkpoints.headers import TensorInfo
from forkq_kernels.exl3 import Exl3Error, decode, reconstruct
from forkq_kernels.exl3.deepseek_v4 import output_slices, stored_names
from forkq_kernels.exl3.format import CODEBOOKS, rates, rotate, unpack_signs
from forkq_kernels.exl3.headers import read_catalog
from forkq_kernels.exl3.linear import linear
from forkq_kernels.exl3.shards import Cut, Member, Shard, cut_members

# One tile for each rate and codebook, with what exllamav3 1.6.5 decodes it to.
TILES = [json.loads(line) for line in Path(__file__).with_name("exl3-tiles.jsonl").read_text().splitlines()]
DTYPES = {torch.int16: "I16", torch.int32: "I32", torch.float16: "F16"}


def headers(**layers):
    return {
        f"{name}.{suffix}": TensorInfo(DTYPES[tensor.dtype], tuple(tensor.shape))
        for name, tensors in layers.items()
        for suffix, tensor in tensors.items()
    }


def weight_of(tensors):
    codebook = next((name for name in CODEBOOKS if name in tensors), "3inst")
    return reconstruct(tensors["trellis"], tensors["suh"], tensors["svh"], codebook)


def loaded(shard, **layers):
    storage = shard.allocate()
    for index, member in enumerate(shard.members):
        for expert, layer in enumerate(member.layers):
            for suffix, tensor in layers[layer.name].items():
                shard.load(storage.__getitem__, index, expert, suffix, tensor)
    shard.check_loaded()
    return shard.packed(storage.__getitem__)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def test_every_rate_and_codebook_decodes_bit_for_bit():
    assert {(t["bits"], t["codebook"]) for t in TILES} == {(b, name) for name in CODEBOOKS for b in rates(name)}
    for tile in TILES:
        trellis = torch.frombuffer(bytearray.fromhex(tile["trellis"]), dtype=torch.int16).view(1, 1, -1)
        assert decode(trellis, tile["codebook"]).numpy().tobytes().hex() == tile["tile"], tile["bits"]


def test_tiles_lie_input_axis_first():
    trellis = random_layer(128, 256, 3, "mcg")["trellis"]
    assert torch.equal(decode(trellis, "mcg")[32:48, 80:96], decode(trellis[2:3, 5:6], "mcg"))


def test_rotation_is_sylvesters_matrix_and_its_own_inverse():
    matrix = rotate(torch.eye(128))
    signs = [[(-1) ** (row & column).bit_count() for column in range(128)] for row in range(128)]
    torch.testing.assert_close(matrix * 128**0.5, torch.tensor(signs).float())
    torch.testing.assert_close(rotate(matrix), torch.eye(128))


def test_old_sign_fields_are_read_low_bit_first():
    signs = unpack_signs(torch.tensor([2, -32768], dtype=torch.int16))
    assert signs.dtype == torch.float16
    assert signs.tolist() == [-1 if index in (1, 31) else 1 for index in range(32)]


@pytest.mark.parametrize(
    ("trellis", "codebook", "message"),
    [
        (torch.zeros(1, 1, 40, dtype=torch.int16), "mcg", "2.5 bits"),
        (torch.zeros(1, 32, dtype=torch.int16), "mcg", "a trellis is"),
        (torch.zeros(1, 1, 32, dtype=torch.int32), "mcg", "int16"),
        (torch.zeros(1, 1, 32, dtype=torch.int16), "mul2", "unknown EXL3 codebook"),
    ],
)
def test_decode_refuses_what_is_no_trellis(trellis, codebook, message):
    with pytest.raises(Exl3Error, match=message):
        decode(trellis, codebook)


def test_the_format_is_readable_without_triton():
    modules = ", ".join(f"forkq_kernels.exl3.{name}" for name in ("headers", "shards", "deepseek_v4"))
    tools = Path(__file__).parents[2] / "tools"
    code = f"import sys; sys.modules['triton'] = None; import {modules}"
    assert subprocess.run([sys.executable, "-c", code], cwd=tools).returncode == 0


def test_headers_give_rate_codebook_and_padded_sizes():
    tensors = headers(a=random_layer(200, 128, 2.5, "mul1"), b=random_layer(128, 256, 4, "3inst"))
    catalog = read_catalog(
        tensors | {"c.weight": TensorInfo("BF16", (8, 8)), "d.weight": TensorInfo("F8_E4M3", (8, 8))}
    )
    assert [layer[:5] for layer in catalog.layers.values()] == [
        ("a", 256, 128, 2.5, "mul1"),
        ("b", 128, 256, 4, "3inst"),
    ]
    assert [catalog.unquantized(name) for name in "acde"] == [False, True, False, False]
    catalog.add_names(lambda name: None if name.startswith("b") else f"model.{name}")
    assert catalog.layers["model.a"].name == "a"
    assert "model.c" in catalog and "model.b" not in catalog


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"trellis": None}, "x.trellis is missing"),
        ({"svh": None}, "x.svh is missing"),
        ({"mul1": ("I32", ())}, "x.mcg and x.mul1"),
        ({"trellis": ("I16", (8, 8, 144))}, "x.trellis has shape [8, 8, 144], which means 9 bits"),
        ({"trellis": ("I16", (8, 8, 40))}, "x.trellis has shape [8, 8, 40], which means 2.5 bits"),
        ({"trellis": ("I16", (8, 4, 64))}, "x.trellis is I16 [8, 4, 64]"),
        ({"trellis": ("U8", (8, 8, 64))}, "x.trellis is U8"),
        ({"suh": ("F16", (256,))}, "x.suh is F16 [256]"),
        ({"suh": None, "su": ("I16", (128,))}, "x.su is I16 [128]"),
    ],
)
def test_broken_layers_are_refused_by_name(change, message):
    tensors = headers(x=random_layer(128, 128, 4, "mcg")) | {f"x.{suffix}": info for suffix, info in change.items()}
    with pytest.raises(Exl3Error, match=re.escape(message)):
        read_catalog({name: TensorInfo(*info) for name, info in tensors.items() if info})


@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_shards_add_up_to_the_layer(ranks):
    tensors = random_layer(512, 512, 3, "mul1")
    layer, x = read_catalog(headers(x=tensors)).layers["x"], torch.randn(3, 512)
    cuts, whole = [Cut.share(512, rank, ranks) for rank in range(ranks)], Cut.share(512)
    columns = [linear(x, loaded(Shard([Member([layer], cut)], whole), x=tensors)) for cut in cuts]
    rows = [linear(x[:, c.start : c.stop], loaded(Shard([Member([layer], whole)], c), x=tensors)) for c in cuts]
    for result in (torch.cat(columns, 1), sum(rows)):
        torch.testing.assert_close(result, x @ weight_of(tensors).T, atol=1e-4, rtol=0)


def test_a_vocabulary_may_be_cut_anywhere():
    tensors = random_layer(128, 300, 4, "mcg")
    layer, x = read_catalog(headers(head=tensors)).layers["head"], torch.randn(2, 128)
    pieces = []
    for start, stop in ((0, 100), (100, 290), (290, 300), (300, 300)):
        shard = Shard([Member([layer], Cut(start, stop, 300))], Cut.share(128), overlap=True)
        pieces.append(linear(x, loaded(shard, head=tensors))[:, slice(*shard.columns[0])])
    torch.testing.assert_close(torch.cat(pieces, 1), x @ weight_of(tensors)[:300].T, atol=1e-4, rtol=0)


def test_other_cuts_must_fall_between_blocks():
    layer = read_catalog(headers(x=random_layer(384, 384, 4, "mcg"))).layers["x"]
    half, whole = Cut.share(384, 1, 2), Cut.share(384)
    with pytest.raises(Exl3Error, match=r"x\.trellis cannot be cut to outputs 192 to 384"):
        Shard([Member([layer], half)], whole)
    with pytest.raises(Exl3Error, match=r"x\.trellis cannot be cut to inputs 192 to 384"):
        Shard([Member([layer], whole)], half)
    with pytest.raises(Exl3Error, match=r"x\.trellis has 384 inputs, but the model's layer has 256"):
        Shard([Member([layer], whole)], Cut.share(256))


def test_one_stored_layer_may_hold_several_parts():
    catalog = read_catalog(headers(qkv=random_layer(128, 1024, 2, "mcg"), z=random_layer(128, 256, 2, "mcg")))

    def cuts(rank, ranks):
        parts = [Cut.share(size, rank, ranks) for size in (256, 256, 512, 256)]
        members = cut_members(list(catalog.layers.values()), parts)
        return [(source, member.layers[0].name, *member.outputs) for source, member in members]

    assert cuts(0, 1) == [(0, "qkv", 0, 1024, 1024), (3, "z", 0, 256, 256)]
    assert cuts(1, 2) == [
        (0, "qkv", 128, 256, 1024),
        (0, "qkv", 384, 512, 1024),
        (0, "qkv", 768, 1024, 1024),
        (3, "z", 128, 256, 256),
    ]


def test_storage_is_the_checkpoints_bytes_at_any_mix_of_rates():
    kinds = {"a": (2, "mcg"), "b": (3, "mcg"), "c": (2, "mcg"), "d": (2, "mul1")}
    layers = {name: random_layer(256, 256, *kind) for name, kind in kinds.items()}
    a, b, c, d = read_catalog(headers(**layers)).layers.values()
    shard = Shard([Member([a, b], Cut.share(256)), Member([c, d], Cut.share(256))], Cut.share(256))
    packed = loaded(shard, **layers)
    for name, (member, expert) in {"a": (0, 0), "b": (0, 1), "c": (1, 0), "d": (1, 1)}.items():
        assert torch.equal(reconstruct(*packed.member(member, expert)), weight_of(layers[name]))
    stored = sum(tensor.nbytes for tensors in layers.values() for tensor in tensors.values())
    assert sum(tensor.nbytes for tensor in shard.allocate().values()) == pytest.approx(stored, rel=0.001)


def test_old_files_load_and_padding_is_silent():
    tensors = random_layer(128, 100, 4, "3inst")
    old = {"trellis": tensors["trellis"], "su": torch.arange(8).short(), "sv": -torch.arange(8).short()}
    shard = Shard([Member([read_catalog(headers(x=old)).layers["x"]], Cut.share(100))], Cut.share(128))
    expected = reconstruct(old["trellis"], unpack_signs(old["su"]), unpack_signs(old["sv"]), "3inst")
    weight = reconstruct(*loaded(shard, x=old).member(0))
    assert torch.equal(weight[:100], expected[:100]) and not weight[100:].any()


def test_a_tensor_that_never_arrives_or_has_changed_is_named():
    tensors = random_layer(128, 128, 4, "mcg")
    shard = Shard([Member([read_catalog(headers(x=tensors)).layers["x"]], Cut.share(128))], Cut.share(128))
    storage = shard.allocate()
    shard.check_loaded(allow_untouched=True)
    with pytest.raises(Exl3Error, match=r"x\.svh arrived with shape \[64\]"):
        shard.load(storage.__getitem__, 0, 0, "svh", tensors["svh"][:64])
    shard.load(storage.__getitem__, 0, 0, "trellis", tensors["trellis"])
    with pytest.raises(Exl3Error, match=r"x\.suh is in the checkpoint, but"):
        shard.check_loaded(allow_untouched=True)


@pytest.mark.parametrize(
    ("module", "names"),
    [
        ("model.layers.3.attn.fused_wqa_wkv", ["layers.3.attn.wq_a", "layers.3.attn.wkv"]),
        ("language_model.model.layers.3.ffn.shared_experts.down_proj", ["layers.3.ffn.shared_experts.w2"]),
        ("model.layers.44.ffn.experts", ["mtp.1.ffn.experts"]),
        ("model.layers.43.e_proj", ["mtp.0.e_proj"]),
        ("model.context_wkv_proj", ["mtp.0.attn.wkv", "mtp.1.attn.wkv"]),
        ("lm_head", ["head"]),
    ],
)
def test_deepseek_v4_names(module, names):
    assert stored_names(module, target_layers=43, parts=2) == names


def test_output_slices_are_matched_by_their_whole_number():
    def slices(numbers, groups):
        layers = {f"wo_a.slice.{number}": random_layer(128, 128, 1, "mcg") for number in numbers}
        return [layer.name for layer in output_slices(read_catalog(headers(**layers)), "wo_a", groups)]

    assert slices(range(12), 12) == [f"wo_a.slice.{number}" for number in range(12)]
    assert slices([], 8) == []
    with pytest.raises(Exl3Error, match=r"wo_a\.slice\.1\.trellis is missing"):
        slices([0, *range(2, 12)], 12)
    with pytest.raises(Exl3Error, match=r"wo_a\.slice\.8\.trellis does not fit"):
        slices(range(9), 8)
