"""Tiny models of transformers' families, and FlashAttention's interface without its kernel."""

import contextlib
import itertools
from unittest import mock

import torch
import transformers
from transformers import modeling_flash_attention_utils as flash
from transformers.models.auto import modeling_auto

DECODERS = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
ENCODERS = modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES

FLASH = "flash_attention_2"
_CHECK = "_check_and_adjust_attn_implementation"  # which looks for the package and a GPU

# Each family has its own words for its sizes.
_SIZES = {
    300: "vocab_size vocab_size_per_layer_input entity_vocab_size encoder_hash_byte_group_vocab",
    256: "max_position_embeddings n_positions max_seq_len max_target_positions context_length",
    64: "mamba_d_ssm d_inner attention_hidden_size",
    32: """hidden_size d_model n_embd emb_dim embedding_size embedding_dim word_embed_proj_dim dim
        intermediate_size ffn_dim n_inner dff d_ff hidden_dim decoder_ffn_dim encoder_ffn_dim
        ffn_hidden_size moe_intermediate_size shared_expert_intermediate_size lru_width
        shared_intermediate_size intermediate_size_mlp moe_shared_expert_intermediate_size
        expert_ffn_hidden_size dense_intermediate_size input_embedding_size output_embedding_size
        hidden_size_global""",
    16: """head_dim d_head v_head_dim kv_lora_rank q_lora_rank o_lora_rank kv_channels
        linear_key_head_dim linear_value_head_dim linear_head_dim index_head_dim global_head_dim
        hidden_size_per_layer_input attention_head_size swa_head_dim""",
    8: """qk_rope_head_dim qk_nope_head_dim rotary_dim state_size mamba_d_state ssm_state_size
        mamba_chunk_size chunk_size laurel_rank""",
    4: """num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers
        num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num""",
    2: """num_attention_heads num_key_value_heads n_head n_heads num_heads num_kv_heads
        decoder_attention_heads encoder_attention_heads attention_heads num_experts_per_tok moe_k
        num_experts_per_token
        moe_topk linear_num_key_heads linear_num_value_heads linear_num_heads index_n_heads o_groups
        num_decoder_attention_heads num_encoder_attention_heads swa_num_key_value_heads
        swa_num_attention_heads""",
    1: "num_expert_group n_group topk_group n_groups mamba_n_groups first_k_dense_replace",
    0: "num_kv_shared_layers",
}
SIZES = {name: size for size, names in _SIZES.items() for name in names.split()}

# What the sizes above do not settle.
_MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16}
_HYBRID = {"layer_types": ["conv", "full_attention"] * 2}
_INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16}
_QWEN4 = _INDEXER | {"indexer_budget": 8, "indexer_compress_ratio": 4}
_ROPE = {"rope_type": "default", "rope_theta": 1e4}
_DOTS = {"per_layer_config": {}, "head_dim": 16, "shared_experts_intermediate_size": 32}
SPECIAL = {
    "bamba": _MAMBA | {"attn_layer_indices": [1]},
    "blt": {"patch_in_forward": False},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": _ROPE | {"mrope_section": [2, 2, 4]}}
    },
    "dbrx": {
        "attn_config": {"rope_theta": 1e4, "kv_n_heads": 2, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 32, "ffn_hidden_size": 32},
    },
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "dots3_note": {"vision_config": None, "audio_config": None},
    "dots3_note_text": _DOTS,
    "esm": {"vocab_size": 300, "pad_token_id": 1},
    "falcon_h1": _MAMBA,
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": _MAMBA | {"layer_types": ["linear_attention", "full_attention"] * 2},
    "hunyuan_v1_dense": {"head_dim": 16},
    "hunyuan_v1_moe": {"head_dim": 16},
    "kolibri1_1": {"index_num_heads": 1, "index_layers": [1], "kv_source_layers": [0, 1, 2, 1]},
    "lfm2": _HYBRID,
    "lfm2_moe": _HYBRID,
    "mamba2": {"num_heads": 4},
    "mimo_v2_flash": {"num_key_value_heads": 1, "head_dim": 48},
    "ministral": {"head_dim": 16},
    "modernbert": {"local_attention": 8},
    "qwen4_exp_text": _QWEN4,
    "reformer": {
        "axial_pos_embds": False,
        "attn_layers": ["local", "local"],
        "local_attn_chunk_length": 8,
    },
    "ultrabert": {"sliding_window": 4},
    "xmod": {"default_language": "en_XX"},
    "zaya": {"num_experts_per_tok": 1},
}


def _shrunk(config):
    """The options that make a configuration tiny."""
    options = {}
    for name, value in config.to_dict().items():
        if isinstance(inner := vars(config).get(name), transformers.PreTrainedConfig):
            options[name] = _shrunk(inner) | {"model_type": inner.model_type}
        elif name in SIZES and (type(value) is int or name == "num_key_value_heads"):
            options[name] = SIZES[name]
        elif name.endswith(("_token_id", "_token_index")) and isinstance(value, int | list):
            options[name] = value if value in range(3) else 299
        elif name.endswith(("layer_types", "layers_block_type")) and value:
            options[name] = list(itertools.islice(itertools.cycle(dict.fromkeys(value)), 4))
    if "qk_rope_head_dim" in options and "head_dim" in options:
        options["head_dim"] = options["qk_rope_head_dim"]
    return options | SPECIAL.get(config.model_type, {})


def tiny(family, *, encoder=False, attention=None, **options):
    """A model with random weights, the same each time."""
    kind = transformers.CONFIG_MAPPING[family]
    options = _shrunk(kind()) | options
    if hasattr(kind(), "is_decoder"):
        options["is_decoder"] = not encoder
    auto = transformers.AutoModelForMaskedLM if encoder else transformers.AutoModelForCausalLM
    with torch.device("meta"):
        if (size := auto.from_config(kind(**options)).num_parameters()) > 3e7:
            raise ValueError(f"{size:,} parameters are not tiny")
    torch.manual_seed(0)
    return auto.from_config(kind(**options), attn_implementation=attention).eval()


def _attend(q, k, v, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0):
    """`flash_attn_func`, for arrays of (rows, tokens, heads, width)."""
    places = torch.arange(q.shape[1], device=q.device)
    behind = places[:, None] - places
    left, right = (len(places) if side < 0 else side for side in window_size)
    seen = (behind <= left) & (-behind <= (0 if causal else right))
    k, v = (array.repeat_interleave(q.shape[2] // k.shape[2], 2) for array in (k, v))
    scores = torch.einsum("rqhw,rkhw->rhqk", q, k) * (softmax_scale or q.shape[3] ** -0.5)
    scores = softcap * (scores / softcap).tanh() if softcap else scores
    weights = scores.where(seen, -torch.inf).softmax(3)
    return torch.einsum("rhqk,rkhw->rqhw", weights, v).contiguous()


def _attend_varlen(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k,
    softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0,
):  # fmt: skip
    """`flash_attn_varlen_func`: each segment alone."""
    lengths = cu_seqlens_q.diff().tolist()
    assert cu_seqlens_q.dtype == torch.int32 and cu_seqlens_q.equal(cu_seqlens_k)
    assert max_seqlen_q == max_seqlen_k == max(lengths)
    segments = zip(*(array[None].split(lengths, 1) for array in (q, k, v)), strict=True)
    options = softmax_scale, causal, window_size, softcap
    return torch.cat([_attend(*segment, *options)[0] for segment in segments])


@contextlib.contextmanager
def flash_stand_in(dense=_attend, varlen=_attend_varlen):
    """transformers' own dispatch then chooses between these two functions."""
    functions = dense, varlen, None, flash._pad_input, flash._unpad_input
    with (
        mock.patch.object(
            transformers.PreTrainedModel, _CHECK, lambda _, name, *a, **k: name or "eager"
        ),
        mock.patch.object(flash, "_lazy_imports", return_value=functions),
        mock.patch("transformers.integrations.flash_attention.get_target_dtype", lambda *_: None),
        mock.patch.object(flash, "_loaded_implementation", None),
    ):
        yield
