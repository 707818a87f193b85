"""Train a tiny T5 on span corruption with the Hugging Face Trainer.

    python examples/t5.py CACHE --out runs/t5
    torchrun --nproc-per-node 2 examples/t5.py CACHE --out runs/t5 --resume

The cache's tokenizer needs T5's sentinels, as `--tokenizer google-t5/t5-small` has.
"""

import argparse

from transformers import T5Config, T5ForConditionalGeneration, TrainingArguments, set_seed

import tokenmill
from tokenmill.integrations.transformers import Trainer


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cache")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--seq-len", type=int, default=64, help="the encoder's input length")
    parser.add_argument("--batch-size", type=int, default=12, help="rows a step, on all processes")
    parser.add_argument("--out", default="runs/t5", help="the folder for checkpoints")
    parser.add_argument("--resume", action="store_true", help="go on from the last checkpoint")
    args = parser.parse_args()

    cache = tokenmill.open_cache(args.cache)
    loader = tokenmill.Loader(
        cache,
        seq_len=args.seq_len,
        global_batch_size=args.batch_size,
        objective=tokenmill.SpanCorruption(),
        steps=args.steps,
    )

    set_seed(0)
    config = T5Config(
        vocab_size=cache.vocab_size,
        pad_token_id=cache.pad_id,
        decoder_start_token_id=cache.pad_id,
        d_model=64,
        d_kv=16,
        d_ff=256,
        num_layers=2,
        num_heads=4,
    )
    training = TrainingArguments(
        args.out,
        per_device_train_batch_size=4,
        learning_rate=3e-3,
        logging_steps=0.1,
        save_steps=0.5,
        use_cpu=True,
    )
    trainer = Trainer(T5ForConditionalGeneration(config), training, train_dataset=loader)
    trainer.train(resume_from_checkpoint=args.resume)


if __name__ == "__main__":
    main()
