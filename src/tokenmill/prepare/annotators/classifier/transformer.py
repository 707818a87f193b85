"""A Hugging Face sequence classifier or regressor, which scores as the library's pipeline does.

Its settings are read from its JSON files, so that only the workers load transformers and weights.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np

from tokenmill.errors import TokenmillError, message_of, require
from tokenmill.option_names import option
from tokenmill.prepare.annotate.annotator import DocumentBatch
from tokenmill.prepare.annotators.classifier import files
from tokenmill.prepare.annotators.classifier.files import ModelFiles, read_json
from tokenmill.prepare.annotators.classifier.model import Model, sigmoid, softmax
from tokenmill.prepare.annotators.classifier.ngrams import Floats

_BATCH_TOKENS = {"cpu": 2**11, "cuda": 2**15}  # with padding
_NO_LIMIT = 10**9  # a tokenizer that has no limit states a larger one
_CHARACTERS_A_TOKEN = 256  # far more than any text has, so a huge one need not be tokenized whole


class TransformerModel(Model):
    is_neural = True

    def __init__(self, found: ModelFiles, max_tokens: int | None) -> None:
        self._files, self.digest = found, found.digest
        config = read_json(found.path / files.CONFIG)
        tokenizer = read_json(found.path / files.TOKENIZER_CONFIG)
        _check(found, config, tokenizer)
        require("torch", extra="transformers", purpose="A Hugging Face model")
        names = config.get("id2label") or {}
        count = len(names) or config.get("num_labels", 2)
        self.labels = [str(names.get(str(number), f"LABEL_{number}")) for number in range(count)]
        self.default_label = self.labels[0] if count == 1 else None
        self.gives_probabilities = config.get("problem_type") != "regression"
        self._independent = count == 1 or config.get("problem_type") == "multi_label_classification"
        self.max_tokens = _token_limit(config, tokenizer, max_tokens)

    def scores(self, batch: DocumentBatch) -> Floats:
        texts = batch.texts
        try:
            outputs = self._outputs(texts)
        except MemoryError:
            raise
        except Exception as error:  # the library has no class of its own for them
            raise TokenmillError(
                f"The model {self._files.name} failed: {message_of(error):.600}"
            ) from error
        if not self.gives_probabilities:
            return outputs
        return sigmoid(outputs) if self._independent else softmax(outputs)

    def _outputs(self, texts: list[str]) -> Floats:
        import torch

        tokenizer, network = self._loaded
        most = _CHARACTERS_A_TOKEN * (self.max_tokens or 0)
        part = slice(most) if tokenizer.truncation_side == "right" else slice(-most, None)
        texts = [text[part] for text in texts]
        encoded = tokenizer(texts, truncation=True, max_length=self.max_tokens)
        # A decoder finds a row's last token by its own id for padding.
        pad_id = getattr(network.config, "pad_token_id", None)
        pads = "attention_mask" in encoded and pad_id is not None
        pads = pads and pad_id == tokenizer.pad_token_id
        batch_tokens = _BATCH_TOKENS[network.device.type] if pads else 0
        outputs = np.full((len(texts), len(self.labels)), np.nan)
        for rows in _by_length(list(map(len, encoded["input_ids"])), batch_tokens):
            inputs = {name: [values[row] for row in rows] for name, values in encoded.items()}
            inputs = tokenizer.pad(inputs, padding=pads, padding_side="right", return_tensors="pt")
            with torch.inference_mode():
                logits = network(**inputs.to(network.device)).logits
            outputs[rows] = logits.float().cpu().numpy()
        return outputs

    @cached_property
    def _loaded(self) -> tuple[Any, Any]:
        """The tokenizer, and the network. A worker sees only the GPU that is its own."""
        import torch

        library = require("transformers", extra="transformers", purpose="A Hugging Face model")
        folder = self._files.here()
        tokenizer = library.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        with _without_progress_bars(library.logging):
            network, loading = library.AutoModelForSequenceClassification.from_pretrained(
                folder, trust_remote_code=False, use_safetensors=True, output_loading_info=True
            )
        if missing := sorted(loading["missing_keys"]):
            raise TokenmillError(
                f"its files lack the weights {', '.join(missing[:3])}, so its scores would be "
                "random. Name a model that was trained to classify texts."
            )
        network.config.use_cache = False
        return tokenizer, network.to("cuda" if torch.cuda.is_available() else "cpu")


@contextmanager
def _without_progress_bars(logging: Any) -> Iterator[None]:
    """Each worker's would be drawn over the job's."""
    shown = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if shown:
            logging.enable_progress_bar()


def _by_length(lengths: Sequence[int], batch_tokens: int) -> Iterator[list[int]]:
    """The numbers of the texts that have tokens, in batches of like lengths, the longest first."""
    order = sorted(np.flatnonzero(lengths).tolist(), key=lambda number: -lengths[number])
    start = 0
    while start < len(order):
        count = max(batch_tokens // lengths[order[start]], 1)
        yield order[start : start + count]
        start += count


def _check(found: ModelFiles, config: dict[str, Any], tokenizer: dict[str, Any]) -> None:
    """Refuse what is no sequence classifier, or cannot be loaded without running its code."""

    def has(*names: str) -> bool:
        return any((found.path / name).is_file() for name in names)

    if not config:
        raise TokenmillError(
            f"The folder has no {files.CONFIG}, and `train_classifier` did not make it. To use a "
            "fastText model, name its file."
        )
    if "auto_map" in config or "auto_map" in tokenizer:
        raise TokenmillError(
            "It needs code from its repository, which tokenmill never runs. If you trust that "
            "code, load the model in an `Annotator` of your own."
        )
    kinds = config.get("architectures") or []
    if kinds and not any(str(kind).endswith("ForSequenceClassification") for kind in kinds):
        raise TokenmillError(
            f"It is a {kinds[0]}. Name a model that was trained to classify texts: one whose "
            "architecture ends in ForSequenceClassification."
        )
    # Either of the last two would have the library read weights that were not checked.
    is_plain = "transformers_weights" not in config and not has("adapter_config.json")
    if not has(files.WEIGHTS, files.WEIGHTS_INDEX) or not is_plain:
        raise TokenmillError(
            f"Its weights must all be in {files.WEIGHTS} or its shards, since a pickle can run "
            "code. If you trust the model, load it with transformers, merge any adapter, and "
            "`save_pretrained` it to a new folder."
        )
    if not has(*files.VOCABULARIES):
        raise TokenmillError("It has no tokenizer. `save_pretrained` one to the same folder.")


def _token_limit(config: dict[str, Any], tokenizer: dict[str, Any], wanted: int | None) -> int:
    stated = [tokenizer.get("model_max_length"), config.get("max_position_embeddings")]
    stated.append(config.get("n_positions"))
    limits = [int(n) for n in stated if isinstance(n, int | float) and 0 < n < _NO_LIMIT]
    if wanted is None and not limits:
        raise TokenmillError(
            f"It does not say how many tokens it takes. Pass {option('max_tokens')}."
        )
    if wanted and limits and wanted > min(limits):
        raise TokenmillError(
            f"It takes at most {min(limits):,} tokens. Lower {option('max_tokens')}."
        )
    return wanted or min(limits)
