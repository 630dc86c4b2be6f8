"""The compiled MoE routers of vLLM in plain torch: for a CPU, or a GPU host on which they do not load."""

from vllm import _custom_ops


def route(scores, weights, ids, renormalize=False, bias=None, factor=1.0):
    ids.copy_((scores if bias is None else scores + bias).topk(ids.shape[1]).indices)
    chosen = scores.gather(1, ids.long())
    weights.copy_(factor * chosen / (chosen.sum(1, keepdim=True) if renormalize else 1))


def topk_softmax(weights, ids, _, logits, renormalize=False, e_score_correction_bias=None, is_padding=None):
    route(logits.float().softmax(1), weights, ids, renormalize, e_score_correction_bias)


def topk_sigmoid(
    weights, ids, _, logits, renormalize=False, e_score_correction_bias=None, routed_scaling_factor=1.0, is_padding=None
):
    route(logits.float().sigmoid(), weights, ids, renormalize, e_score_correction_bias, routed_scaling_factor)


def use_plain_torch():
    _custom_ops.topk_softmax, _custom_ops.topk_sigmoid = topk_softmax, topk_sigmoid
