"""What the classes and configs of transformers say about a model, which no tiny batch shows."""

import inspect
import sys
from typing import Any

import torch

from tokenmill.errors import TokenmillError
from tokenmill.integrations._tensors import has_block_mask
from tokenmill.load.batching.objective import Batch, CausalLM, Objective


def transformers_parts(model: torch.nn.Module) -> list[Any]:
    """The outermost transformers models within any wrappers."""
    if hasattr(type(model), "main_input_name"):
        return [model]
    return [part for child in model.children() for part in transformers_parts(child)]


def _nested_parts(model: torch.nn.Module) -> list[Any]:
    return [module for module in model.modules() if hasattr(type(module), "main_input_name")]


def attention_of(model: torch.nn.Module) -> str:
    """The name of its attention kernel, such as "sdpa", or "" if it has none."""
    names = {_attention(part) for part in transformers_parts(model)}
    return " and ".join(sorted(names))


def _attention(part: Any) -> str:
    return str(part.config._attn_implementation)  # noqa: SLF001  # it has no public name


def require_objective(model: torch.nn.Module, objective: Objective) -> None:
    """Refuse a model that could copy its labels, or would predict them at the wrong place."""
    parts, name = transformers_parts(model), type(objective).__name__
    if not parts:
        return
    kind = type(parts[0]).__name__
    if isinstance(objective, CausalLM) and all(map(_sees_ahead, parts)):
        other = "SpanCorruption" if parts[0].config.is_encoder_decoder else "MaskedLM"
        raise TokenmillError(
            f"The loader's objective is {name}, whose labels are the inputs. {kind} sees each "
            f"token that it predicts, so it would learn to copy. Pass objective={other}(), or use "
            "a decoder: for BERT's kin, the class for causal LM with is_decoder=True."
        )
    if objective.bidirectional and all(
        _is_a(part, "CAUSAL") and not _sees_ahead(part) for part in parts
    ):
        raise TokenmillError(
            f"The loader's objective is {name}, which needs a model that attends both ways, and "
            f"{kind} predicts each token from those before it. Use CausalLM(), the default, or an "
            "encoder. For a decoder that is to attend both ways, set is_causal=False in its config."
        )


def _sees_ahead(part: Any) -> bool:
    config = part.config
    if config.is_encoder_decoder or not getattr(config, "is_causal", True):
        return True
    if config.model_type in ("cpmant", "xlnet"):  # listed as causal, but only given further inputs
        return True
    if getattr(config, "use_bidirectional_attention", None) in (True, "all"):
        return True
    if _is_a(part, "MASKED") and not _is_a(part, "CAUSAL"):
        return True
    is_decoder = getattr(config, "is_decoder", False) or getattr(config, "causal", False)
    return config.model_type in _classes("MASKED") and not is_decoder


def _is_a(part: Any, task: str) -> bool:
    """Whether a model is a "CAUSAL" or a "MASKED" language model.

    It goes by class names, so that subclasses and a repository's own classes count too.
    """
    names, suffix = _classes(task).values(), f"For{task.title()}LM"
    return any(c.__name__ in names or c.__name__.endswith(suffix) for c in type(part).__mro__)


def _classes(task: str) -> Any:
    from transformers.models.auto import modeling_auto

    return getattr(modeling_auto, f"MODEL_FOR_{task}_LM_MAPPING_NAMES")


def cannot_take(model: torch.nn.Module, batch: Batch) -> bool:
    """Whether a model is known to misread a batch. Trying could crash the device."""
    parts = _nested_parts(model)
    if has_block_mask(batch):  # FlashAttention takes any mask for the places of padding
        return any("flash" in _attention(part) for part in parts)
    if parts and "cu_seq_lens_q" in batch:  # BART would number a flat batch from end to end
        return not any("position_ids" in inspect.signature(p.forward).parameters for p in parts)
    return False


def sliding_windows(model: torch.nn.Module) -> dict[Any, int | None]:
    """How far an encoder's layers see, by the keys under which it takes a mask for each.

    One 4-D mask would replace every layer's window. This is empty if no layer has one.
    """
    for part in _nested_parts(model):
        code = (sys.modules[kind.__module__] for kind in type(part).__mro__)
        if not any(hasattr(each, "create_bidirectional_sliding_window_mask") for each in code):
            continue
        config = part.config.get_text_config()
        if "sliding_window" in (getattr(config, "per_layer_attributes", None) or ()):
            return dict(enumerate(layer.sliding_window for layer in config.per_layer_config))
        if "sliding_attention" in getattr(config, "layer_types", ()):
            return {"full_attention": None, "sliding_attention": config.sliding_window}
    return {}


def position_table(model: torch.nn.Module) -> tuple[int, int | None] | None:
    """Where a model's learnt positions start, and how many it has. None if it shows no table."""
    for module in (each for part in transformers_parts(model) for each in part.modules()):
        if (table := getattr(module, "position_embeddings", None)) is None:
            continue
        size, pad = getattr(table, "num_embeddings", None), vars(module).get("padding_idx")
        if pad is not None and getattr(table, "padding_idx", None) == pad:
            return int(pad) + 1, size  # RoBERTa and its kin keep the pad id for padding's position
        if (defaults := dict(module.named_buffers(recurse=False)).get("position_ids")) is not None:
            return int(defaults.min()), size
    return None
