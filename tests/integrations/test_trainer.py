import shutil
from types import SimpleNamespace

import pytest
import torch
import transformers
from accelerate import Accelerator, PartialState
from support.trainer_job import (
    ROWS,
    AtStep,
    arguments,
    bert,
    by_hand,
    checkpointed,
    held_out,
    llama,
    logged,
    masked_run,
    sharded_stream,
    watch,
)
from support.training import (
    Journal,
    all_plain,
    global_rows,
    journals,
    mixture_of,
    stream_of,
    torchrun,
    unchecked,
    wait_until_stalled,
)

import tokenmill
from tokenmill import TokenmillError, TokenmillWarning
from tokenmill.integrations.torch import dataloader
from tokenmill.integrations.transformers import Trainer

pytestmark = pytest.mark.filterwarnings(
    "error::tokenmill.TokenmillWarning", "ignore:The loop has waited:tokenmill.TokenmillWarning"
)


def loader_of(cache, **options):
    return tokenmill.Loader(cache, **ROWS | {"steps": 6} | options)


def trained(model, out, loader, resume=None, callbacks=None, **options):
    trainer = Trainer(model, arguments(out, **options), train_dataset=loader, callbacks=callbacks)
    trainer.train(resume)
    return trainer


def recording(model):
    rows = []
    return watch(model, lambda key, part: rows.extend(part)), rows


def rows_of(batches):
    return [row for batch in batches for row in batch["input_ids"].tolist()]


@pytest.fixture(scope="module")
def pair(prose, tmp_path_factory):
    """What two processes saw before they were killed."""
    folder = tmp_path_factory.mktemp("trainer")
    cache = shutil.copytree(prose, folder / "cache")
    sharded_stream(folder)  # writes its files
    with torchrun(2, "trainer_job", folder, cache) as job:
        wait_until_stalled(job, folder, 2)
    moved = shutil.move(cache, folder / "elsewhere")
    return SimpleNamespace(notes=journals(folder, 2), folder=folder, cache=moved)


def test_a_run_killed_on_two_processes_resumes_on_one(pair, prose, tmp_path):
    straight = checkpointed(tmp_path, prose, Journal(tmp_path / "straight", 0))
    straight.train()
    resumed = checkpointed(pair.folder / "run", pair.cache, Journal(tmp_path / "resumed", 0))
    resumed.train(resume_from_checkpoint=True)

    batches = [batch["input_ids"].tolist() for batch in loader_of(prose, steps=8)]
    assert global_rows(journals(tmp_path / "straight", 1), "rows", 8) == batches
    assert global_rows(pair.notes, "rows", 8) == batches[:5]
    assert global_rows(journals(tmp_path / "resumed", 1), "rows", 8) == batches[3:]
    assert global_rows(pair.notes, "evaluated", 8) == [rows_of([b]) for b in held_out(prose)]

    for key, before, steps in zip(
        ("loss", "eval_loss"), pair.notes[0]["losses"][0], ([1, 2, 3, 4], [4]), strict=True
    ):
        expected = logged(straight, key)
        assert dict(before) == pytest.approx({step: expected[step] for step in steps}, rel=1e-4)
        assert logged(resumed, key) == pytest.approx(expected, rel=1e-4)


def test_a_masked_model_on_a_ramp_has_the_same_losses_on_two_processes(pair, prose, tmp_path):
    data_parallel, tensor_parallel = pair.notes[0]["masked"]
    alone = pytest.approx(masked_run(tmp_path, prose), rel=1e-4)
    assert data_parallel == alone and tensor_parallel == alone


def test_accelerate_neither_shards_again_nor_counts_read_ahead(pair, prose):
    for rank, notes in enumerate(pair.notes):
        share = all_plain(loader_of(prose, steps=5, rank=rank, world_size=2))
        assert notes["prepared"] == notes["bare"] == [share]
        assert notes["resumed"] == [share[2:]]
        assert "not skip_first_batches" in notes["skipped"][0]
        assert notes["tensor parallel"] == [all_plain(loader_of(prose, steps=5))] * 2
        assert "group=" in notes["split model"][0]


def test_each_rank_resumes_its_own_part_of_a_sharded_stream(pair):
    for rank, notes in enumerate(pair.notes):
        rows = rows_of(sharded_stream(pair.folder).for_rank(rank, 2))
        assert [row for part in notes["streamed"] for row in part] == rows + rows[40:]
        assert "Leave the dataloader out of prepare" in notes["one state"][0]


def test_what_would_train_on_part_of_the_data_is_refused(pair):
    for notes in pair.notes:
        assert ["integrations.transformers.Trainer" in m for m in notes["plain Trainer"]] == [1] * 3
        assert "Make the loader without rank=" in notes["own ranks"][0]


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (llama, {"global_batch_size": {0: 1, 2: 7, 4: 4}}),
        (llama, {"layout": "varlen", "packing": "best_fit"}),
        (llama, {"split": "validation", "steps": None, "drop_last": False}),
        (bert, {"objective": tokenmill.MaskedLM(return_chosen=True), "packing": "best_fit"}),
    ],
)
def test_accumulated_steps_are_steps_on_whole_global_batches(prose, tmp_path, model, options):
    trainer = trained(model(), tmp_path, loader_of(prose, **options), lr_scheduler_type="constant")
    expected = by_hand(model(), loader_of(prose, **options))
    assert list(logged(trainer).values()) == pytest.approx(expected, rel=1e-4)


def test_a_loss_function_gets_the_count_of_tokens(prose, tmp_path):
    def loss_of(outputs, labels, num_items_in_batch):
        logits = outputs.logits[:, :-1].transpose(1, 2)
        total = torch.nn.functional.cross_entropy(logits, labels[:, 1:], reduction="sum")
        return total / num_items_in_batch

    args = arguments(tmp_path, lr_scheduler_type="constant")
    trainer = Trainer(llama(), args, train_dataset=loader_of(prose), compute_loss_func=loss_of)
    trainer.train()
    expected = by_hand(llama(), loader_of(prose))
    assert list(logged(trainer).values()) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("model", [llama, bert])
def test_evaluation_is_the_mean_over_every_scored_token(prose, tmp_path, model):
    options = {"objective": tokenmill.MaskedLM()} if model is bert else {}
    parts = list(unchecked(held_out(prose, **options)))
    whole = parts[0] | {k: torch.cat([p[k] for p in parts]) for k in parts[0] if k != "use_cache"}
    ordinary = [{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}]

    def count_targets(prediction):
        return {"targets": int((prediction.label_ids != -100).sum())}

    datasets = {"ours": held_out(prose, **options), "ordinary": ordinary}
    args = arguments(tmp_path)
    trainer = Trainer(model(), args, eval_dataset=datasets, compute_metrics=count_targets)
    for _ in range(2):
        metrics = trainer.evaluate()
        assert metrics["eval_ours_loss"] == pytest.approx(model()(**whole).loss.item(), rel=1e-5)
        assert metrics["eval_ours_targets"] == (whole["labels"] != -100).sum()
        assert metrics["eval_ordinary_targets"] == 3


@pytest.mark.parametrize("source", ["cache", "stream"])
def test_evaluation_has_the_last_batch_by_default(prose, tmp_path, source):
    def loader(**options):
        data = (
            tokenmill.open_cache(prose, "validation") if source == "cache" else stream_of(tmp_path)
        )
        return tokenmill.Loader(data, seq_len=32, global_batch_size=11, **options)

    rows = []
    model = watch(llama(), lambda key, part: rows.extend(part))
    Trainer(model, arguments(tmp_path, per_device_eval_batch_size=11)).evaluate(loader())
    assert rows == rows_of(loader(drop_last=False)) != rows_of(loader())


def test_a_log_names_the_loaders_step_of_its_batch(prose, tmp_path):
    loader = loader_of(prose)
    skip = AtStep(1, lambda: loader.seek(3))
    trainer = trained(llama(), tmp_path, loader, callbacks=[skip], max_steps=3, learning_rate=0)
    assert logged(trainer, "loader_step") == {1: 0, 2: 3, 3: 4}
    losses = [llama()(**batch).loss.item() for batch in unchecked(loader_of(prose))]
    assert list(logged(trainer).values()) == pytest.approx([losses[n] for n in (0, 3, 4)], abs=1e-3)


def test_a_collator_is_refused_unless_it_would_change_nothing(prose, tmp_path):
    args, loader = arguments(tmp_path), loader_of(prose)
    with pytest.raises(TokenmillError, match="data_collator would never run"):
        Trainer(llama(), args, dict, loader)
    with pytest.raises(TokenmillError, match="data_collator would never run"):
        Trainer(llama(), args, dict).evaluate(loader)
    assert (
        Trainer(llama(), args, transformers.default_data_collator, loader).train().global_step == 6
    )


def test_several_gpus_in_one_process_are_refused(prose, tmp_path, monkeypatch):
    with pytest.raises(TokenmillError, match="torchrun"):
        dataloader(loader_of(prose), model=torch.nn.DataParallel(llama()))
    monkeypatch.setattr(transformers.TrainingArguments, "n_gpu", 2)
    with pytest.raises(TokenmillError, match="torchrun"):
        trained(llama(), tmp_path, loader_of(prose))
    with pytest.raises(TokenmillError, match="torchrun"):
        Trainer(llama(), arguments(tmp_path)).evaluate(loader_of(prose))


def test_each_new_model_of_a_search_has_the_whole_run(prose, tmp_path):
    trainer = Trainer(
        args=arguments(tmp_path), train_dataset=loader_of(prose), model_init=lambda: llama()
    )
    assert trainer.train().training_loss == trainer.train().training_loss


def test_evaluating_on_the_training_loader_does_not_move_it(prose, tmp_path):
    rows, loader = {"rows": [], "evaluated": []}, loader_of(prose, steps=4)
    model = watch(llama(), lambda key, part: rows[key].extend(part))
    args = arguments(tmp_path, eval_strategy="steps", eval_steps=2)
    Trainer(model, args, train_dataset=loader, eval_dataset=loader).train()
    expected = rows_of(loader_of(prose, steps=4))
    assert rows == {"rows": expected, "evaluated": 2 * expected}


@pytest.mark.parametrize("workers", [0, 2])
def test_a_resume_with_dropout_has_the_same_losses(prose, tmp_path, workers):
    def run(resume):
        loader = loader_of(prose, objective=tokenmill.MaskedLM(), global_batch_size={0: 4, 3: 8})
        options = {"save_strategy": "steps", "save_steps": 2, "dataloader_num_workers": workers}
        return logged(trained(bert(dropout=0.5), tmp_path, loader, resume, **options))

    assert run(None) == run(tmp_path / "checkpoint-2")


@pytest.mark.parametrize("kind", ["mixture", "stream"])
def test_mixtures_and_streams_train_evaluate_and_resume(prose, tmp_path, kind):
    def run(resume):
        data = mixture_of(prose) if kind == "mixture" else stream_of(tmp_path)
        every = {"save_strategy": "steps", "save_steps": 7, "eval_strategy": "steps"}
        args = arguments(tmp_path, **every, eval_steps=4, per_device_train_batch_size=8)
        loaders = {"train_dataset": loader_of(data, steps=9), "eval_dataset": loader_of(data)}
        (trainer := Trainer(llama(), args, **loaders)).train(resume)
        return logged(trainer), logged(trainer, "eval_loss")

    losses, evaluations = run(None)
    assert len(losses) == 9 and {4, 8} <= set(evaluations)
    assert run(tmp_path / "checkpoint-7") == (losses, evaluations)


def test_a_stream_that_ends_early_is_not_repeated(tmp_path):
    once, (model, rows) = {"steps": None, "global_batch_size": 32}, recording(llama())
    loader = loader_of(stream_of(tmp_path), **once)
    with pytest.warns(TokenmillWarning, match="The loader has ended"):
        trained(model, tmp_path, loader, max_steps=99, per_device_train_batch_size=32)
    assert rows == rows_of(loader_of(stream_of(tmp_path), **once))


def test_a_resume_is_immediate_however_late(prose, tmp_path):
    saving = {"save_strategy": "steps", "save_steps": 1}
    first = loader_of(prose, steps=10**9 + 3)
    first.seek(10**9)
    with pytest.warns(TokenmillWarning, match="stops after 3 of"):
        trained(llama(), tmp_path, first, **saving)
    file = tmp_path / "checkpoint-1" / "trainer_state.json"
    state = transformers.TrainerState.load_from_json(file)
    state.global_step += 10**9
    state.save_to_json(file)
    model, rows = recording(llama())
    trained(model, tmp_path, loader_of(prose, steps=10**9 + 3), file.parent)
    assert rows == rows_of([first[-2], first[-1]])


def test_a_checkpoint_within_a_step_keeps_that_steps_batch(prose, tmp_path):
    """This is what `enable_jit_checkpoint` does on SIGTERM."""

    class Preempt(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, **others):
            if state.global_step == 2:
                trainer._save_checkpoint(trainer.model, trial=None)

    args = arguments(tmp_path)
    trainer = Trainer(llama(), args, train_dataset=loader_of(prose), callbacks=[Preempt()])
    trainer.train()
    assert logged(trained(llama(), tmp_path, loader_of(prose), True)) == logged(trainer)


def test_a_callback_skips_steps_and_a_checkpoint_remembers(prose, tmp_path):
    loader, (model, rows) = loader_of(prose), recording(llama())
    skip, saving = AtStep(1, lambda: loader.seek(3)), {"save_strategy": "steps", "save_steps": 2}
    with pytest.warns(TokenmillWarning, match="stops after 4 of 6 steps"):
        trained(model, tmp_path, loader, callbacks=[skip], **saving)
    assert rows == rows_of(loader[step] for step in (0, 3, 4, 5))
    model, rows = recording(llama())
    trained(model, tmp_path, loader_of(prose), tmp_path / "checkpoint-2", max_steps=4)
    assert rows == rows_of(loader[step] for step in (4, 5))


def test_a_resume_checks_the_data_and_may_change_the_batch_size(prose, tmp_path):
    saving = {"save_strategy": "steps", "save_steps": 2, "max_steps": 2}
    trained(llama(), tmp_path, loader_of(prose), **saving)
    with pytest.raises(TokenmillError, match="seed was 0 and is now 1"):
        trained(llama(), tmp_path, loader_of(prose, seed=1), True)
    model, rows = recording(llama())
    trained(model, tmp_path, loader_of(prose, global_batch_size=3), True)
    assert rows == rows_of(loader_of(prose))[16:28]

    (tmp_path / "checkpoint-2" / "tokenmill_state.json").unlink()
    with pytest.raises(TokenmillError, match="ignore_data_skip"):
        trained(llama(), tmp_path, loader_of(prose), True)
    loader, (model, rows) = loader_of(prose), recording(llama())
    loader.seek(2)
    trained(model, tmp_path, loader, True, ignore_data_skip=True)
    assert rows == rows_of(loader_of(prose))[16:]


def test_the_run_is_the_loaders_and_never_repeats(prose, tmp_path):
    once = {"split": "validation", "steps": None}
    model, rows = recording(llama())
    with pytest.warns(TokenmillWarning, match="1 epoch, not num_train_epochs=3"):
        trained(model, tmp_path, loader_of(prose, **once), num_train_epochs=3)
    assert rows == rows_of(loader_of(prose, **once))
    endless = loader_of(prose, steps=None, epochs=None)
    assert trained(llama(), tmp_path, endless, max_steps=3).state.global_step == 3


def test_arguments_that_the_loader_overrules_are_pointed_out(prose, tmp_path):
    args = arguments(tmp_path, gradient_accumulation_steps=3)
    trainer = Trainer(llama(), args, train_dataset=loader_of(prose))
    with pytest.warns(TokenmillWarning, match="multiply to 6 rows"):
        trainer.train()
    assert trainer.state.global_step == 6 and args.gradient_accumulation_steps == 3


@pytest.mark.parametrize(
    ("loader", "options", "message"),
    [
        ({}, {"max_steps": 7}, "loader ends after 6 steps"),
        ({}, {"num_train_epochs": 2}, "give it epochs="),
        ({"steps": None, "epochs": None}, {}, "no length"),
        ({"layout": "shifted"}, {}, "do not take"),
    ],
)
def test_refusals(prose, tmp_path, loader, options, message):
    with pytest.raises(TokenmillError, match=message):
        trained(llama(), tmp_path, loader_of(prose, **loader), **options)


def test_refusals_of_other_data(prose, tmp_path):
    with pytest.raises(TokenmillError, match=r"must be a tokenmill\.Loader, not a DataLoader"):
        trained(llama(), tmp_path, unchecked(loader_of(prose)))
    with pytest.raises(TokenmillError, match="batch_eval_metrics"):
        Trainer(llama(), arguments(tmp_path, batch_eval_metrics=True)).evaluate(loader_of(prose))
    with pytest.raises(TokenmillError, match="never end"):
        Trainer(llama(), arguments(tmp_path)).evaluate(loader_of(prose, steps=None, epochs=None))


def test_accelerate_resumes_with_dropout_and_places_batches(prose, tmp_path):
    def run(resume):
        accelerator, model, losses = Accelerator(cpu=True), llama(dropout=0.5).train(), []
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        data = dataloader(loader_of(prose), num_workers=1, model=model)
        model, optimizer, data = accelerator.prepare(model, optimizer, data)
        if resume:
            accelerator.load_state(tmp_path)
        for batch in data:
            accelerator.backward(loss := model(**batch).loss)
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
            if data.step == 2:
                accelerator.save_state(tmp_path)
        return losses

    assert run(resume=False)[2:] == run(resume=True)
    PartialState().device = torch.device("meta")
    assert next(iter(unchecked(loader_of(prose))))["input_ids"].is_meta


@pytest.mark.parametrize(
    "name", ["get_batch_samples", "loss_is_scaled_for_ga", "_save_checkpoint", "_get_output_dir"]
)
def test_a_hook_that_is_gone_is_named(tmp_path, monkeypatch, name):
    monkeypatch.delattr(transformers.Trainer, name)
    with pytest.raises(TokenmillError, match=f"transformers .* has no {name}"):
        Trainer(llama(), arguments(tmp_path))


def test_a_private_hook_with_other_parameters_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.Trainer, "_save_checkpoint", lambda self, trial: None)
    with pytest.raises(TokenmillError, match="parameters of _save_checkpoint"):
        Trainer(llama(), arguments(tmp_path))


def test_a_checkpoint_that_bypasses_the_loaders_state_stops_the_run(prose, tmp_path):
    class Bypassing(Trainer):
        _save_checkpoint = transformers.Trainer._save_checkpoint

    args = arguments(tmp_path, save_strategy="steps", save_steps=2)
    with pytest.raises(TokenmillError, match="step 2 lacks the loader's state"):
        Bypassing(llama(), args, train_dataset=loader_of(prose)).train()
