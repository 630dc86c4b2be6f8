"""Closed loading without an engine: names, the converter's factors, and the ledger."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from bench.exl3_weights import random_layer
from forkq_kernels.checkpoints.headers import TensorInfo, read_headers
from forkq_kernels.exl3 import Exl3Error, reconstruct
from forkq_kernels.exl3.architectures import MATCHED, REFUSED, check_architecture, output_factor
from forkq_kernels.exl3.embeddings import decode_table
from forkq_kernels.exl3.headers import read_catalog
from forkq_kernels.exl3.ledger import Ledger, decoded_weight
from forkq_kernels.exl3.pack import Pack, Plain, is_padded, member_cuts, member_sizes
from forkq_kernels.exl3.shards import Cut

ROOT = Path(__file__).parents[2]
PACKS = ROOT / "tests/engine/packs"
DTYPES = {torch.int16: "I16", torch.int32: "I32", torch.float16: "F16", torch.float32: "F32"}


def quantized(*names):
    layer = random_layer(128, 128, 2, "mcg")
    return {f"{name}.{suffix}": tensor for name in names for suffix, tensor in layer.items()}


def pack_of(tensors, drafter=False, **config):
    headers = {name: TensorInfo(DTYPES[tensor.dtype], tuple(tensor.shape)) for name, tensor in tensors.items()}
    return Pack(read_catalog(headers), {"num_hidden_layers": 2} | config, drafter)


def claiming(pack, *names):
    ledger = Ledger(pack)
    for name in names:
        ledger.claim(name, [(f"{name}.{suffix}", lambda tensor: None) for suffix in pack.layers[name].suffixes])
    return ledger


@pytest.mark.parametrize(
    ("prefix", "stored"),
    [
        ("model.layers.1.mlp.experts.3.up_proj", "model.layers.1.block_sparse_moe.experts.3.w3"),
        ("model.layers.1.ffn.experts.3.w1", "layers.1.ffn.experts.3.w1.rank0"),
        ("language_model.model.layers.0.moe.experts.0.w2", "model.language_model.layers.0.experts.0.down_proj"),
        ("language_model.lm_head", "head"),
    ],
)
def test_a_matrix_is_found_under_the_engines_name(prefix, stored):
    pack = pack_of(quantized(stored, "model.layers.0.mlp.experts.3.up_proj", "visual.layers.1.experts.3.w3"))
    assert pack.layers[prefix].name == stored


def test_an_ambiguous_name_matches_only_as_it_stands():
    pack = pack_of(quantized("layers.0.ffn.w1", "layers.0.mlp.gate_proj"))
    assert "layers.0.ffn.w1" in pack.layers and "model.layers.0.mlp.gate_proj" not in pack.layers


@pytest.mark.parametrize("stored", ["mtp.layers.0.o", "mtp.0.o", "model.layers.2.o", "model.mtp.layers.0.o"])
def test_a_drafter_and_its_target_see_only_their_own_layers(stored):
    tensors = quantized(stored, "model.layers.0.o") | {"model.layers.2.enorm.weight": torch.ones(2)}
    assert pack_of(tensors).layers["layers.0.o"].name == "model.layers.0.o"
    for prefix in ("model.layers.0.o", "model.layers.2.mtp_block.o"):
        assert pack_of(tensors, drafter=True).layers[prefix].name == stored


@pytest.mark.parametrize("beyond", ["model.layers.2.o", "model.layers.7.o"])
def test_a_layer_beyond_the_configs_depth_is_refused_unless_it_is_an_mtp_layer(beyond):
    with pytest.raises(Exl3Error, match=f"gives the model 2 layers, but the pack has {beyond}.trellis"):
        pack_of(quantized("model.layers.0.o", beyond, "model.layers.3.eh_proj"), num_mtp_modules=3)


def test_w1_is_a_fused_layer_only_if_the_pack_has_both_parts():
    split = quantized("mlp.gate_proj", "mlp.up_proj") | {"mlp.w1.weight": torch.ones(2, 2)}
    assert pack_of(split).member_names("mlp.w1", {"w1": ["w1"]}) == ["mlp.gate_proj", "mlp.up_proj"]
    assert pack_of({"aligner.w1.weight": torch.ones(2, 2)}).member_names("aligner.w1", {}) == ["aligner.w1"]


def test_keys_serve_as_values_only_where_the_config_says_so():
    tensors = quantized("layers.0.attn.q_proj", "layers.0.attn.k_proj")
    pack = pack_of(tensors, attention_k_eq_v=True)
    assert [m.name[-6] for m in pack.members(pack.member_names("layers.0.attn.qkv_proj", {}))] == ["q", "k", "k"]
    with pytest.raises(Exl3Error, match=r"v_proj\.trellis is missing"):
        (pack := pack_of(tensors)).members(pack.member_names("layers.0.attn.qkv_proj", {}))


def test_parts_of_a_layer_and_stored_matrices_need_not_correspond():
    assert member_cuts([512, 256], [Cut.share(768, 1, 2)]) == [(0, Cut(384, 512, 512)), (1, Cut(0, 256, 256))]
    assert member_cuts([384], [Cut.share(128), Cut.share(256)]) == [(0, Cut(0, 384, 384))]
    halves = [Plain(name, 128, 256, "F16") for name in "ab"]
    assert member_sizes(halves, [400]) == [200, 200]
    assert is_padded(halves, 100, 512) and not is_padded(halves, 128, 512)
    with pytest.raises(Exl3Error, match=r"a and b have \[256, 256\] outputs"):
        member_sizes(halves, [128, 384])


@pytest.mark.parametrize(
    ("config", "name", "factor"),
    [
        ({"model_type": "laguna"}, "model.layers.3.mlp.experts.7.down_proj", 128),
        ({"model_type": "laguna"}, "model.layers.3.mlp.shared_expert.down_proj", 1),
        ({"text_config": {"model_type": "mistral4"}}, "language_model.model.layers.3.mlp.experts.7.down_proj", 128),
        ({"model_type": "mimo_v2"}, "model.layers.47.mlp.experts.7.down_proj", 128),
        ({"model_type": "mimo_v2"}, "model.layers.46.mlp.experts.7.down_proj", 1),
        ({"model_type": "mimo_v2", "attention_value_scale": 0.5}, "model.mtp.layers.0.self_attn.o_proj", 2),
        ({"model_type": "llama", "attention_value_scale": 0.5}, "model.layers.0.self_attn.o_proj", 1),
    ],
)
def test_factors_that_the_converter_bakes_in(config, name, factor):
    assert output_factor(config, name) == factor


def test_the_manual_lists_each_architecture_that_is_matched_or_refused():
    page = (ROOT / "docs/patches/exl3.md").read_text()
    assert [name for name in (*MATCHED, *REFUSED) if name not in page] == []
    with pytest.raises(Exl3Error, match="DFlashDraftModel are not supported"):
        check_architecture({"architectures": ["DFlashDraftModel"]})


def test_leftovers_are_dropped_and_ordinary_tensors_passed_on():
    parts = [f"layers.0.attn.{part}_proj" for part in "qkv"]
    leftovers = {"layers.0.attn.qkv.weight": torch.ones(2, 2), "layers.0.attn.qkv.bias": torch.ones(2)}
    tensors = quantized(*parts, "lm_head", "mtp.fc", "visual.fc") | leftovers | {"norm.weight": torch.ones(2)}
    ledger = claiming(pack_of(tensors), *parts)
    ledger.close(whole=True, towers=False)
    with pytest.raises(Exl3Error, match="was never loaded"):
        ledger.check_arrived()
    assert [name for name, _ in ledger.route(tensors.items(), once=True)] == ["norm.weight"]
    ledger.check_arrived()
    with pytest.raises(Exl3Error, match="Two files of the pack hold"):
        list(ledger.route(tensors.items(), once=True))
    with pytest.raises(Exl3Error, match=r"q_proj\.mul1 was not in the pack's headers"):
        list(ledger.route([(f"{parts[0]}.mul1", torch.ones(1))]))


@pytest.mark.parametrize(
    ("other", "whole", "towers"), [("layers.1.a", True, False), ("layers.0.b", False, False), ("visual.a", False, True)]
)
def test_an_unclaimed_trellis_of_a_part_that_was_built_is_refused(other, whole, towers):
    with pytest.raises(Exl3Error, match=f"No layer of the model takes {other}.trellis"):
        claiming(pack_of(quantized("layers.0.a", other)), "layers.0.a").close(whole, towers)


def test_an_ordinary_tensor_in_two_files_is_refused():
    tensors = {"norm.weight": torch.ones(2)}
    with pytest.raises(Exl3Error, match=r"Two files of the pack hold norm\.weight"):
        list(Ledger(pack_of(tensors)).route([*tensors.items()] * 2, once=True))


def test_a_lost_codebook_marker_is_refused_where_the_config_names_the_codebook(caplog):
    tensors = quantized("a", "b")
    assert pack_of(tensors).layers and not caplog.text
    del tensors["b.mcg"]
    assert pack_of(tensors).layers["b"].codebook == "3inst" and "such as b, have no codebook marker" in caplog.text
    with pytest.raises(Exl3Error, match=r"b\.mcg is missing"):
        pack_of(tensors, quantization_config={"codebook": "mcg"})


def test_a_codebook_that_only_the_config_names_is_reported(caplog):
    assert pack_of(quantized("a"), quantization_config={"codebook": "mcg"}).layers and not caplog.text
    assert pack_of(quantized("a"), quantization_config={"codebook": "mul1"}).layers["a"].codebook == "mcg"
    assert "codebook mul1, but no matrix has it" in caplog.text


def test_an_unknown_codebook_is_refused():
    with pytest.raises(Exl3Error, match="codebook 'mul2', which is not supported"):
        pack_of(quantized("a"), quantization_config={"codebook": "mul2"})


@pytest.mark.parametrize(
    ("name", "where", "value", "message"),
    [
        ("a.trellis", (-1, -1), 0, "filled with zeros"),
        ("a.trellis", 3, 0, "filled with zeros"),
        ("a.suh", slice(None), 0, "filled with zeros"),
        ("a.svh", 5, torch.inf, "not finite"),
        ("a.suh", 5, torch.nan, "not finite"),
    ],
)
def test_values_that_no_quantizer_writes_are_refused(name, where, value, message):
    tensors = quantized("a")
    tensors[name][where] = value
    with pytest.raises(Exl3Error, match=f"{name} .*{message}"):
        list(claiming(pack_of(tensors), "a").route(tensors.items()))


def test_fp32_scales_that_overflow_fp16_are_refused():
    tensors = quantized("a")
    tensors["a.suh"] = tensors["a.suh"].float()
    tensors["a.suh"][5] = 1e9
    with pytest.raises(Exl3Error, match=r"a\.suh .*not finite in fp16"):
        list(claiming(pack_of(tensors), "a").route(tensors.items()))


@pytest.mark.parametrize(("written", "renamed"), [("mcg", "mul1"), ("mul1", "mcg")])
def test_a_marker_with_the_other_codebooks_multiplier_is_refused(written, renamed):
    """The markers are those that exllamav3's converter wrote."""
    stored = (item for path in sorted(PACKS.glob("*/model.safetensors")) for item in load_file(path).items())
    marker = next(tensor for name, tensor in stored if name.endswith(f".{written}"))
    matrix = {name: tensor for name, tensor in quantized("a").items() if name != "a.mcg"}

    def route(codebook, value):
        tensors = matrix | {f"a.{codebook}": value}
        return list(claiming(pack_of(tensors), "a").route(tensors.items()))

    assert route(written, marker) == route(renamed, torch.ones_like(marker)) == []
    with pytest.raises(Exl3Error, match=rf"a\.{renamed} holds the multiplier of {written}"):
        route(renamed, marker)


def test_slices_that_no_layer_takes_name_the_patch_for_them():
    with pytest.raises(Exl3Error, match="a wheel with dsv4-exl3"):
        claiming(pack_of(quantized("layers.0.attn.wo_a.slice.0"))).close(whole=True, towers=False)


def test_two_layers_cannot_claim_one_tensor():
    with pytest.raises(Exl3Error, match=r"a\.trellis matches both a and b"):
        claiming(pack_of(quantized("a")), "a").claim("b", [("a.trellis", print)])


def test_decoding_joins_members_without_their_padding_each_time_that_they_arrive():
    tensors, delivered = quantized("a") | {"b.weight": torch.randn(128, 128)}, []
    pack = pack_of(tensors)
    ledger = Ledger(pack)
    ledger.claim("x", decoded_weight(pack.members("ab"), [100, 28], 90, torch.device("cpu"), delivered.append))
    assert list(ledger.route([*tensors.items()] * 2)) == []
    first = reconstruct(tensors["a.trellis"], tensors["a.suh"], tensors["a.svh"], "mcg")
    expected = torch.cat([first[:100], tensors["b.weight"][:28]])[:, :90]
    assert [torch.equal(weight, expected) for weight in delivered] == [True, True]


def test_a_quantized_table_decodes_to_the_embeddings_that_it_was_made_from():
    """Both packs come from the same model."""
    tensors, table = load_file(PACKS / "llama-embed/model.safetensors"), torch.empty(384, 128)
    decode_table(tensors["model.embed_tokens.trellis"], tensors["model.embed_tokens.signs"], table)
    original = load_file(PACKS / "llama/model.safetensors")["model.embed_tokens.weight"].float()
    assert (table - original).norm() < 0.02 * original.norm()


def test_a_damaged_table_is_refused():
    headers = read_headers(PACKS / "llama-embed")
    assert Pack(read_catalog(headers), json.loads((PACKS / "llama-embed/config.json").read_text())).tables
    with pytest.raises(Exl3Error, match="not an embedding table"):
        read_catalog(headers | {"model.embed_tokens.trellis": TensorInfo("I16", (384, 96))})
