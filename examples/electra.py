"""Train a tiny ELECTRA: a generator fills in masked tokens, and a discriminator spots the fakes.

    python examples/electra.py CACHE
    python examples/electra.py CACHE --sentence-pairs

The cache's tokenizer needs a mask token, as BERT's has. ELECTRA's own rows of two segments,
`--sentence-pairs`, need a cache that was built with `--line-ends`.
"""

import argparse

import torch
from transformers import ElectraConfig, ElectraForMaskedLM, ElectraForPreTraining

import tokenmill

DISCRIMINATOR_WEIGHT = 50


def config(cache, seq_len, width):
    return ElectraConfig(
        vocab_size=cache.vocab_size,
        pad_token_id=cache.pad_id,
        max_position_embeddings=seq_len,
        embedding_size=32,
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=2,
        num_attention_heads=width // 16,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cache")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--seq-len", type=int, default=64)
    parser.add_argument("--batch-size", type=int, default=12)
    parser.add_argument("--sentence-pairs", action="store_true")
    args = parser.parse_args()

    cache = tokenmill.open_cache(args.cache)
    loader = tokenmill.Loader(
        cache,
        seq_len=args.seq_len,
        global_batch_size=args.batch_size,
        steps=args.steps,
        packing=tokenmill.SentencePairs() if args.sentence_pairs else "split",
        objective=tokenmill.MaskedLM(mask_share=0.85, random_share=0, return_chosen=True),
    )

    torch.manual_seed(0)
    generator = ElectraForMaskedLM(config(cache, args.seq_len, width=16))
    discriminator = ElectraForPreTraining(config(cache, args.seq_len, width=64))
    discriminator.electra.embeddings = generator.electra.embeddings
    both = torch.nn.ModuleList([generator, discriminator])
    optimizer = torch.optim.AdamW(both.parameters(), lr=3e-3)

    for batch in tokenmill.integrations.torch.dataloader(loader, model=generator):
        chosen = batch.pop("chosen")
        guessed = generator(**batch)
        samples = torch.distributions.Categorical(logits=guessed.logits[chosen].detach()).sample()
        corrupted = batch["input_ids"].masked_scatter(chosen, samples)
        replaced = chosen & (corrupted != batch["labels"])
        judged = discriminator(**batch | {"input_ids": corrupted, "labels": replaced})

        loss = guessed.loss + DISCRIMINATOR_WEIGHT * judged.loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        parts = f"generator {guessed.loss:.4f}, discriminator {judged.loss:.4f}"
        print(
            f"step {loader.step}: loss {loss:.4f} ({parts}; show --step {loader.step - 1})",
            flush=True,
        )


if __name__ == "__main__":
    main()
