"""Training the head on the features of a frozen backbone."""

from dataclasses import replace

from torch import Tensor

from clf_train.checkpoint import Checkpoint
from clf_train.training.context import StageContext
from clf_train.training.objectives import encode_targets
from clf_train.training.recipe import BASE_LR, Recipe, compute_probe_epochs
from clf_train.training.trainer import Batch, BatchSampler, TrainableModule, Trainer
from clf_train.training.validation import LINEAR_PROBE, Epoch, EpochHistory
from clf_train.training.warm_start import preserve_base_predictions


def resolve_probe_recipe(context: StageContext) -> Recipe:
    """Unless the backbone is frozen, the epochs, optimizer and `lr` are those of fine-tuning."""
    if context.recipe.freeze:
        return context.recipe
    epochs = compute_probe_epochs(len(context.train_variants))
    return replace(context.recipe, epochs=epochs, optimizer="adamw", lr=BASE_LR, head_lr=BASE_LR)


def fit_linear_probe(
    context: StageContext,
    train_features: Tensor,
    val_features: Tensor,
    base: Checkpoint | None = None,
) -> EpochHistory:
    """Train the head of `context.model`, and leave the weights of the best epoch in it.

    With a `base`, training continues from the head that was transferred from it.
    """
    model, dataset, recipe = context.model, context.dataset, resolve_probe_recipe(context)
    sample_indices = [variant.sample_index for variant in context.train_variants]
    targets = encode_targets(dataset, sample_indices)
    sampler = BatchSampler(dataset.class_indices[sample_indices], dataset.stratum_count, recipe)
    if base:
        targets = preserve_base_predictions(base, context, train_features, targets, sampler.prior)
    else:
        model.reset_head(recipe.seed)
    module = TrainableModule(model, context.validation.objective, sampler.prior, [model.backbone])
    trainer, history = Trainer(module, recipe, sampler.step_count), EpochHistory()
    for epoch_index in range(recipe.epochs):
        batch_rows = sampler.sample_epoch(epoch_index)
        batches = (Batch(train_features[rows], targets[rows]) for rows in batch_rows)
        loss, accuracy = trainer.train_epoch(epoch_index, batches)
        metrics = context.validation.evaluate_head(model, val_features)
        epoch = Epoch(LINEAR_PROBE, recipe.size, loss, accuracy, metrics)
        # In the first half, a high validation accuracy is mostly noise.
        history.record_epoch(epoch, model.head, is_selectable=epoch_index >= recipe.epochs // 2)
        context.epoch_callback(epoch.to_record())
    model.head.load_state_dict(history.best_weights)
    return history
