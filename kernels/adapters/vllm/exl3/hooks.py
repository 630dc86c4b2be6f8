"""What vLLM calls for every model. It does nothing, and imports nothing more, unless the model is EXL3."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import wraps
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch.nn import Module
    from vllm.config import VllmConfig

    from ....exl3.pack import Pack
    from .config import Exl3Config

BUILDING: "ContextVar[tuple[Exl3Config, Pack] | None]" = ContextVar("exl3_model_being_built", default=None)


def loading_exl3(initialize: "Callable[..., Module]") -> "Callable[..., Module]":
    """Wraps `initialize_model`, which a multimodal model calls again for its language model."""

    @wraps(initialize)
    def wrapper(vllm_config: "VllmConfig", **options: Any) -> "Module":
        model_config = options.get("model_config") or vllm_config.model_config
        if model_config.quantization != "exl3" or BUILDING.get():
            return initialize(vllm_config, **options)
        from .loading import build

        return build(lambda: initialize(vllm_config, **options), vllm_config, model_config)

    return wrapper


def config_for_exl3_head() -> "Exl3Config | None":
    """The quantization config for a head that its model builds without one."""
    building = BUILDING.get()
    return building[0] if building and "lm_head" in building[1].layers else None
