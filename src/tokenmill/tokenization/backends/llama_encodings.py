"""The split patterns and special tokens of Llama 3 and Llama 4, which Meta's rank files lack."""

import xxhash

from tokenmill.tokenization.backends.tiktoken_encoding import (
    LLAMA3_PATTERN,
    O200K_PATTERN,
    EncodingConfig,
)


def _reserved(start: int, stop: int, purpose: str = "") -> list[str]:
    return [f"{purpose}reserved_special_token_{number}" for number in range(start, stop)]


_LLAMA3 = [
    *("begin_of_text", "end_of_text", *_reserved(0, 2), "finetune_right_pad_id", "step_id"),
    *("start_header_id", "end_header_id", "eom_id", "eot_id", "python_tag", "image"),
    *_reserved(2, 246),
]
_LLAMA4 = [
    *("begin_of_text", "end_of_text", "fim_prefix", "fim_middle", "fim_suffix"),
    *("header_start", "header_end", "eom", "eot", "step", *_reserved(0, 6, "text_post_train_")),
    *("python_start", "python_end", "finetune_right_pad", *_reserved(8, 69, "text_post_train_")),
    *("image_start", "image_end", *_reserved(0, 2, "vision_"), "tile_x_separator"),
    *("tile_y_separator", *_reserved(2, 6, "vision_"), "image", *_reserved(6, 7, "vision_")),
    *("patch", *_reserved(7, 1048, "vision_"), *_reserved(0, 8, "reasoning_")),
    *("reasoning_thinking_start", "reasoning_thinking_end", *_reserved(0, 904)),
]
_BY_DIGEST = {
    "1f1f03cde6fa7f3efd1154877c8d4386": (LLAMA3_PATTERN, _LLAMA3),
    "f9c6a13f3ee9339305cc4dd13bb758d4": (O200K_PATTERN, _LLAMA4),
}


def llama_config(rank_file: bytes) -> EncodingConfig | None:
    """The pattern and special tokens for one of Meta's rank files, or None for any other file."""
    words = rank_file.split()
    known = _BY_DIGEST.get(xxhash.xxh3_128_hexdigest(b" ".join(words)))
    if known is None:
        return None
    pattern, names = known
    special_tokens = {f"<|{name}|>": id_ for id_, name in enumerate(names, len(words) // 2)}
    return EncodingConfig(pattern, special_tokens)
