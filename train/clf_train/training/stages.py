"""Training a classifier: linear probe, distillation, fine-tuning, selection and calibration."""

import logging
from dataclasses import dataclass, replace

from torch import Tensor

from clf_train.augmentation.policy import AugmentationPolicy
from clf_train.checkpoint import Checkpoint, DatasetRecord
from clf_train.models.batch_norm_folding import fold_batch_norms
from clf_train.models.classifier import ModelConfig
from clf_train.models.state_dict import StateDict, copy_state_dict
from clf_train.training.candidates import (
    Candidate,
    extract_labeled_features,
    extract_split_features,
    interpolate_weights,
    is_unbeatable,
    select_checkpoint,
)
from clf_train.training.context import StageContext, TaskContext
from clf_train.training.distillation import (
    Teacher,
    TeacherScores,
    compute_distillation_targets,
    is_teacher_worse,
    load_teacher,
)
from clf_train.training.distributed import run_local_primary_first
from clf_train.training.finalization import finalize_model
from clf_train.training.finetune import fine_tune_model
from clf_train.training.geometric_probe import GeometricProbe, crop_image, find_safe_flips
from clf_train.training.label_preservation import sample_probe_indices
from clf_train.training.linear_probe import fit_linear_probe, resolve_probe_recipe
from clf_train.training.objectives import Objective
from clf_train.training.preparation import build_model, build_stage_context
from clf_train.training.recipe import Recipe, resolve_recipe
from clf_train.training.resume import ResumeFile, open_resume_file
from clf_train.training.time_estimate import TeacherCost, estimate_training_time
from clf_train.training.trainer import TrainingSamples
from clf_train.training.validation import (
    FINE_TUNED,
    INTERPOLATED,
    LINEAR_PROBE,
    Epoch,
    EpochHistory,
    ValidationMetrics,
    ValidationSet,
)

logger = logging.getLogger("edgeclf")


@dataclass(frozen=True)
class TrainingResult:
    checkpoint: Checkpoint
    recipe: Recipe
    augmentation_policy: AugmentationPolicy
    epochs: list[Epoch]
    best_epoch: int
    """An index into `epochs`."""
    probe_metrics: ValidationMetrics | None
    """Of the linear probe's selected epoch, if it ran."""
    selected_checkpoint: str
    """The name of the stage whose weights `checkpoint` holds."""
    teacher_scores: TeacherScores | None
    teacher_cost: TeacherCost | None
    validation: ValidationSet
    val_features: Tensor
    labeled_features: Tensor
    """Of the training images, then of the validation images, for label noise detection."""


def train_classifier(task_context: TaskContext, objective: Objective) -> TrainingResult:
    options, dataset, device = task_context.options, task_context.dataset, task_context.device
    base = task_context.base_checkpoint
    unlabeled_count = sum(sample.split == "unlabelled" for sample in dataset.manifest.samples)
    recipe = resolve_recipe(options, task_context.image_statistics, unlabeled_count, bool(base))
    logger.info("%s, on %s", recipe.format_summary(), device.type)
    with run_local_primary_first():
        config, model = build_model(task_context, recipe)
        teacher = load_teacher(recipe.teacher, dataset, device) if recipe.teacher else None
    if not teacher:
        recipe = replace(recipe, teacher=None)
    resume_file = open_resume_file(options, recipe, dataset)
    with fold_batch_norms(model.backbone):
        teacher_cost = estimate_training_time(model, teacher, dataset, recipe)
        context = build_stage_context(task_context, model, recipe, objective)
        return _run_stages(task_context, context, config, teacher, teacher_cost, resume_file)


def _run_stages(
    task_context: TaskContext,
    context: StageContext,
    config: ModelConfig,
    teacher: Teacher | None,
    teacher_cost: TeacherCost | None,
    resume_file: ResumeFile,
) -> TrainingResult:
    options, base = task_context.options, task_context.base_checkpoint
    model, dataset, recipe = context.model, context.dataset, context.recipe
    if recipe.pretrained and not base:
        model.reset_head(recipe.seed)
    initial_weights = copy_state_dict(model)
    samples = TrainingSamples.from_indices(dataset, dataset.train_indices)
    candidates, probe_history, tuning_history = [], EpochHistory(), EpochHistory()
    teacher_scores, labeled_features = None, None

    # The linear probe is the final model if the backbone is frozen, and otherwise a baseline.
    if recipe.pretrained or recipe.freeze or teacher:
        features = extract_split_features(context)
        probe_history = fit_linear_probe(context, features.train, features.validation, base)
        metrics = probe_history.best_metrics
        logger.info("linear probe: %s", metrics.format_summary())
        candidates.append(Candidate(LINEAR_PROBE, copy_state_dict(model), metrics, features))
        if base:
            initial_weights = candidates[-1].weights  # Its head includes the new classes.
        if not (recipe.freeze or options.is_fine_tuning_requested) and is_unbeatable(metrics):
            logger.info("fine-tuning skipped: it cannot improve on the linear probe")
            recipe = replace(resolve_probe_recipe(context), freeze=True, teacher=None)
        elif teacher:
            distillation = compute_distillation_targets(teacher, context)
            teacher_scores, val_count = distillation.teacher_scores, len(dataset.val_indices)
            if is_teacher_worse(teacher_scores.accuracy, metrics.val_accuracy, val_count):
                logger.info("distillation skipped: the teacher is worse than the linear probe")
            else:
                samples, labeled_features = distillation.samples, distillation.labeled_features
        if labeled_features is None and recipe.pretrained:  # Fine-tuning would fit label noise.
            labeled_features = extract_labeled_features(context, features)

    if not recipe.freeze:
        if recipe.pretrained:
            context = _enable_safe_geometry(context, samples.teacher_outputs is not None)
        model.load_state_dict(initial_weights)  # A new head fine-tunes better than the probe's.
        tuning_history = fine_tune_model(context, samples, resume_file)
        tuned_weights = tuning_history.best_weights
        candidates.append(Candidate(FINE_TUNED, tuned_weights, tuning_history.best_metrics))
        if recipe.is_regularized and not base:
            candidates.append(_evaluate_interpolation(context, initial_weights, tuned_weights))

    images_per_class = len(dataset.train_indices) / len(dataset.class_names)
    selected = select_checkpoint(candidates, images_per_class, len(dataset.val_indices))
    model.load_state_dict(selected.weights)
    features = selected.features or extract_split_features(context)
    if labeled_features is None:
        labeled_features = extract_labeled_features(context, features)
    is_fine_tuned = selected.stage != LINEAR_PROBE or bool(base and base.config.is_fine_tuned)
    config = replace(config, is_fine_tuned=is_fine_tuned)
    spec = finalize_model(context, features, task_context.labels, is_fine_tuned)

    best_epoch = len(probe_history.epochs) + tuning_history.best_index
    return TrainingResult(
        checkpoint=Checkpoint(spec, config, model, DatasetRecord.from_dataset(dataset, base)),
        recipe=recipe,
        augmentation_policy=context.policy,
        epochs=probe_history.epochs + tuning_history.epochs,
        best_epoch=probe_history.best_index if selected.stage == LINEAR_PROBE else best_epoch,
        probe_metrics=probe_history.best_metrics if probe_history.epochs else None,
        selected_checkpoint=selected.stage,
        teacher_scores=teacher_scores,
        teacher_cost=teacher_cost,
        validation=context.validation,
        val_features=features.validation,
        labeled_features=labeled_features,
    )


def _enable_safe_geometry(context: StageContext, is_distilled: bool) -> StageContext:
    """A crop needs the teacher's targets, which describe what remains in view."""
    probe = GeometricProbe(context.model, context.dataset, sample_probe_indices(context.dataset))
    flip = find_safe_flips(probe) if context.recipe.flip == "auto" else context.recipe.flip
    can_crop = is_distilled and probe.is_label_preserving(crop_image)
    logger.info("label-preserving flips: %s; crops: %s", flip, "yes" if can_crop else "no")
    return replace(context, policy=replace(context.policy, flip=flip, can_crop=can_crop))


def _evaluate_interpolation(
    context: StageContext, initial_weights: StateDict, tuned_weights: StateDict
) -> Candidate:
    weights = interpolate_weights(initial_weights, tuned_weights)
    context.model.load_state_dict(weights)
    features = extract_split_features(context)
    metrics = context.validation.evaluate_head(context.model, features.validation)
    logger.info("weight interpolation: %s", metrics.format_summary())
    return Candidate(INTERPOLATED, weights, metrics, features)
