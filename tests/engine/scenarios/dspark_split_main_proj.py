"""main_proj in SGLang's own DeepSeek-V4 draft, loaded from a checkpoint's tensors.

SGLang's compiled kernels are not installed, so it is imported and built as for a CPU, and its own FP8 product, which
needs them, has a stand-in. On a GPU the projection moves there afterwards.
"""

import types
from unittest import mock

import torch

from .running import each, replayed  # noqa: F401  (each is a scenario)

without_gpu = mock.patch.object(torch.cuda, "is_available", lambda: False)
with without_gpu:
    from sglang.srt.arg_groups.speculative_hook import handle_speculative_decoding
    from sglang.srt.configs.model_config import get_config
    from sglang.srt.distributed import parallel_state
    from sglang.srt.layers.quantization import fp8
    from sglang.srt.models.deepseek_v4_dspark import DeepseekV4ForCausalLMDSpark
    from sglang.srt.runtime_context import SpawnRanks, publish
    from sglang.srt.server_args import ServerArgs

stock_batches = []


def stock_product(input, weight, weight_scale, **_):
    stock_batches.append(len(input))
    scale = weight_scale.view(torch.float8_e8m0fnu) if weight_scale.dtype == torch.uint8 else weight_scale
    blocks = weight.float().view(scale.shape[0], -1, scale.shape[1], weight.shape[1] // scale.shape[1])
    return (input.float() @ (blocks * scale.float()[:, None, :, None]).view_as(weight).T).to(input.dtype)


def shuffle_in_place(method, layer):
    """As FlashInfer's TRT-LLM back end does: nothing but the bytes shows it."""
    layer.weight.data.view(torch.uint8).copy_(layer.weight.data.view(torch.uint8).flip(0))


def repack(method, layer):
    """As Marlin does: other parameters take the place of the checkpoint's."""
    layer.weight = torch.nn.Parameter(layer.weight.data.view(torch.int32).T.contiguous(), requires_grad=False)
    layer.weight_scale = torch.nn.Parameter(layer.weight_scale_inv.data.half(), requires_grad=False)
    del layer.weight_scale_inv


@without_gpu
def join(rank, world_size, init_method, **server_args):
    arguments = ServerArgs(model_path="dummy", device="cpu", tp_size=world_size, **server_args)
    publish(arguments, role="test", ranks=SpawnRanks(world_rank=rank))
    make_group = parallel_state.GroupCoordinator.__init__
    gloo_only = dict.fromkeys(["use_pynccl", "use_custom_allreduce", "use_message_queue_broadcaster"], False)
    parallel_state.GroupCoordinator.__init__ = lambda self, **options: make_group(self, **options | gloo_only)
    parallel_state.init_distributed_environment(world_size, rank, init_method, rank, "gloo")
    parallel_state.initialize_model_parallel(backend="gloo")
    fp8.dispatch_w8a8_block_fp8_linear = fp8.dispatch_w8a8_mxfp8_linear = lambda *_, **__: stock_product
    torch.set_default_dtype(torch.bfloat16)


@without_gpu
def build(folder):
    config = get_config(str(folder), trust_remote_code=False)
    quantization = getattr(config, "quantization_config", None)
    return DeepseekV4ForCausalLMDSpark(config, fp8.Fp8Config.from_config(quantization) if quantization else None)


@without_gpu
def load(draft, tensors):
    draft.confidence_head = None  # or the loader would miss its weights
    draft.load_weights(tensors.items())
    layer = draft.stages[0].main_proj
    layer.quant_method.process_weights_after_loading(layer)
    return layer


def run_batches(draft, x, batches):
    stock_batches.clear()
    layer = draft.stages[0].main_proj
    return {
        "outputs": [draft.project_target_hidden(x[:rows]).cpu() for rows in batches],
        "projected": layer(x[:2])[0].cpu(),  # the norm would hide a wrong factor
        "stock_batches": list(stock_batches),
        "bytes": sum(tensor.untyped_storage().nbytes() for tensor in layer.state_dict().values()),
        "classes": (type(layer).__name__, type(layer.quant_method).__name__),
    }


@torch.no_grad()
def project(group, models, x, batches, interpreted=()):
    """Triton's interpreter takes seconds; without it the kernel's torch reference runs."""
    join(**group)
    results = {}
    for label, model in models.items():
        draft = build(model["folder"])
        load(draft, model["tensors"])
        if type(draft.stages[0].main_proj).__name__ == "SplitMainProj":
            from sglang.forkq_kernels import block_fp8

            block_fp8.INTERPRETED = label in interpreted
        results[label] = run_batches(draft, x, batches)
    return results


@torch.no_grad()
def repacking_backend(group, folder, tensors, x, how):
    """Loads zeros, which no shuffle changes, and then the tensors, as an online weight update does."""
    from sglang.forkq_kernels import block_fp8

    block_fp8.INTERPRETED = False
    join(**group)
    fp8.Fp8LinearMethod.process_weights_after_loading = globals()[how]
    draft = build(folder)
    weight = "mtp.0.main_proj.weight"
    blank = torch.zeros_like(tensors[weight])
    address = load(draft, tensors | {weight: blank}).weight.data_ptr()
    assert load(draft, tensors).weight.data_ptr() == address
    return run_batches(draft, x, [3, 40])


def refusal(group, folder, **server_args):
    """The error from building the draft, or None."""
    join(**group, **server_args)
    try:
        build(folder)
    except ValueError as error:
        return str(error)


def refused_arguments(group, **server_args):
    try:
        handle_speculative_decoding(ServerArgs(model_path="dummy", device="cpu", **server_args))
    except ValueError as error:
        return str(error)


def other_draft(group):
    """The error from a DSpark worker whose draft turns out to be another model."""
    from sglang.srt.speculative.dspark_components import dspark_worker_v2 as worker

    join(**group)
    bundle = types.SimpleNamespace(draft_worker=None, draft_model_runner=None, draft_model=torch.nn.Linear(1, 1))
    worker.build_draft_tp_worker = lambda **_: bundle
    worker.get_exec = worker.draft_uses_compressed_kv_attention = worker.model_draft_parallel_spec = mock.Mock()
    worker.get_pp_stage_load_group = mock.Mock()
    try:
        worker.DSparkWorkerV2(server_args=mock.Mock(), gpu_id=0, nccl_port=0, target_worker=mock.MagicMock())
    except ValueError as error:
        return str(error)


@torch.no_grad()
def on_gpu(models, x, batches, **group):
    """The ranks share the first GPU."""
    join(**group)
    results = {}
    for label, model in models.items():
        draft = build(model["folder"])
        layer = load(draft, model["tensors"]).cuda()
        draft.stages[0].main_norm.cuda()
        with mock.patch.object(layer, "gather_output", False):  # a graph cannot hold gloo's gather
            shard = replayed(lambda rows, layer=layer: layer(rows)[0], x[:6].cuda())  # the very first call
        results[label] = run_batches(draft, x.cuda(), batches) | {"replayed_shard": shard}
        if group["world_size"] == 1:
            results[label]["outputs"].append(replayed(draft.project_target_hidden, x[:6].cuda()))
    return results
