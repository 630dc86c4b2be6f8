"""What SGLang calls for every model. It does nothing, and imports nothing more, unless the model is EXL3."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial, wraps
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch.nn import Module

    from .config import Exl3Config

BUILDING: "ContextVar[Exl3Config | None]" = ContextVar("exl3_model_being_built", default=None)


def loading_exl3(initialize: "Callable[..., Module]") -> "Callable[..., Module]":
    """Wraps `_initialize_model`."""

    @wraps(initialize)
    def wrapper(model_config: Any, load_config: Any, quant_config: Any = None) -> "Module":
        construct = partial(initialize, model_config, load_config, quant_config)
        if model_config.quantization != "exl3":
            return construct()
        from .loading import build

        return build(construct, model_config, load_config, quant_config)

    return wrapper


def config_for_exl3_head() -> "Exl3Config | None":
    """The quantization config for a head that its model builds without one."""
    config = BUILDING.get()
    return config if config and config.pack and "lm_head" in config.pack.layers else None
