"""What Megatron-LM was told to do, and whether a run agrees with it."""

import operator
from contextlib import suppress
from typing import Any

import megatron.core

from tokenmill.errors import TokenmillError
from tokenmill.integrations import _requirements
from tokenmill.load.run.run import Run
from tokenmill.load.run.stage_run import StageRun

# These ask Megatron's own dataset for what an isolating objective gives.
_ISOLATING_FLAGS = "reset_attention_mask", "reset_position_ids", "dataloader_inter_document_masking"


class Settings:
    """Newer releases move settings from `args` to a config, and counters to a state."""

    def __init__(self, global_vars: Any) -> None:
        self.args = global_vars.get_args()
        self.progress = getattr(global_vars, "get_train_state", global_vars.get_args)()
        has_config = getattr(global_vars, "is_run_config_initialized", lambda: False)()
        self._config = global_vars.get_run_config() if has_config else None

    def find(self, name: str, *paths: str) -> Any:
        """The first value at these paths in the config, or else the argument of this name."""
        for path in paths:
            with suppress(AttributeError):
                if (value := operator.attrgetter(path)(self._config)) is not None:
                    return value
        return getattr(self.args, name, None)

    def require(self, name: str, *paths: str) -> Any:
        if (value := self.find(name, *paths)) is None:
            raise TokenmillError(
                f"Megatron {megatron.core.__version__} has no {name} in its config or arguments, "
                "so the loader cannot be checked against it. Set it, upgrade tokenmill, or use "
                "tokenmill.integrations.megatron.dataloader in a provider of your own."
            )
        return value

    def omit_attention_mask(self) -> None:
        """Tell Megatron that batches have no attention mask, so that no rank waits for one."""
        self.args.create_attention_mask_in_dataloader = False
        if self.find("", "data.dataset.create_attention_mask"):
            self._config.data.dataset.create_attention_mask = False  # type: ignore[union-attr]


def batch_options(run: Run, settings: Settings) -> dict[str, bool]:
    """What `pretrain_gpt.py` needs in a batch. Refuses settings that it would not honour."""
    args = settings.args
    size = settings.require("padded_vocab_size", "model.vocab_size", "tokenizer.padded_vocab_size")
    _requirements.require_vocabulary(run, size, "Megatron's padded vocabulary")
    _require_data_flags(run, args)
    local = settings.require("transformer_impl", "model.transformer.transformer_impl") == "local"
    packed = bool(getattr(args, "dataloader_inter_document_masking", None))
    if _requirements.packs_isolated_documents(run):
        _require_isolation(args, local=local)
        packed = not local
    if not local:  # only local attention reads the square mask
        settings.omit_attention_mask()
    masked = args.create_attention_mask_in_dataloader
    return {"packed": packed, "masked": masked, "eod_mask_loss": args.eod_mask_loss}


def _require_data_flags(run: Run, args: Any) -> None:
    """Megatron applies these in its own dataset, which the loader replaces."""
    if getattr(args, "fim_data", False):
        raise TokenmillError(
            "`--fim-data` has no effect on a loader. Leave it out, and give the loader "
            "packing=FillInTheMiddle(...)."
        )
    if args.eod_mask_loss and run.stages[0].context.vocabulary.eos_id is None:
        raise TokenmillError("`--eod-mask-loss` needs an end token, and this data has none.")
    for name in _ISOLATING_FLAGS:
        if getattr(args, name, False) and any(map(_joins_documents, run.stages)):
            raise TokenmillError(
                f"`--{name.replace('_', '-')}` asks for documents that are kept apart, and the "
                "loader has isolate_documents=False. Leave out one of the two."
            )


def _joins_documents(stage: StageRun) -> bool:
    return _requirements.packs_documents(stage) and not stage.isolated


def _require_isolation(args: Any, *, local: bool) -> None:
    """Refuse settings under which `pretrain_gpt.py` or the model drops document boundaries."""
    needs = {"`--context-parallel-size 1`": args.context_parallel_size == 1}
    no_pipeline = {"`--pipeline-model-parallel-size 1`": args.pipeline_model_parallel_size == 1}
    if local:
        others = "hybrid_layer_pattern", "hybrid_override_pattern", "experimental_attention_variant"
        needs |= no_pipeline | {
            "`--no-masked-softmax-fusion`": not args.masked_softmax_fusion,
            "the attention mask from the dataloader": args.create_attention_mask_in_dataloader,
            "no `--window-size`": not getattr(args, "window_size", None),
            "plain attention in every layer": not any(getattr(args, n, None) for n in others),
        }
    else:
        release = tuple(map(int, megatron.core.__version__.split(".")[:2]))
        overlaps = release >= (0, 16) and args.overlap_moe_expert_parallel_comm
        needs["an upgrade to 0.16 or later"] = release >= (0, 16)
        needs["no `--overlap-moe-expert-parallel-comm`"] = not overlaps
        if (flag := getattr(args, "dataloader_inter_document_masking", None)) is not None:
            needs["`--dataloader-inter-document-masking`"] = flag
        elif release >= (0, 19):
            needs["`--dataloader-inter-document-masking`, which it lacks"] = False
        else:
            needs |= no_pipeline | {
                "`--tensor-model-parallel-size 1`": args.tensor_model_parallel_size == 1,
                "`--micro-batch-size 1`": args.micro_batch_size == 1,
            }
    if missing := [name for name, met in needs.items() if not met]:
        raise TokenmillError(
            f"To keep packed documents apart with `--transformer-impl {args.transformer_impl}`, "
            f"this Megatron needs {' and '.join(missing)}. Or let them attend to each other, with "
            "CausalLM(isolate_documents=False)."
        )
