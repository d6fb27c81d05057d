"""Turning the selected weights into a deployable model and its spec."""

from torch import Tensor

from clf_runtime.spec import ModelSpec
from clf_train.augmentation.transforms import INFRARED
from clf_train.augmentation.variants import Variant, create_unaugmented_variants, read_variants
from clf_train.data.sampling import subsample_evenly
from clf_train.models.grad_cam import GRAD_CAM_IMAGE_COUNT, add_grad_cam
from clf_train.training.candidates import SplitFeatures
from clf_train.training.context import StageContext
from clf_train.training.features import compute_logits, extract_features
from clf_train.training.objectives import encode_targets
from clf_train.training.ood import fit_novelty_scorer
from clf_train.training.unusable_images import select_unusable_issues

_MIN_COLOR_CHECK_IMAGES = 30


def finalize_model(
    context: StageContext, features: SplitFeatures, labels: tuple[str, ...], is_fine_tuned: bool
) -> ModelSpec:
    """Calibrate `context.model`, attach its novelty and heatmap outputs, and return its spec."""
    model, dataset, validation = context.model, context.dataset, context.validation
    thresholds = validation.calibrate_head(model, features.validation)
    model.novelty, novelty_threshold = fit_novelty_scorer(context, features, is_fine_tuned)
    sample_indices = subsample_evenly(dataset.train_indices.tolist(), GRAD_CAM_IMAGE_COUNT)
    variants = create_unaugmented_variants(sample_indices)
    add_grad_cam(model, read_variants(dataset.image_cache, variants))
    depends_on_color = _is_color_dependent(context, features.validation)
    return ModelSpec(
        labels,
        dataset.image_cache.input_spec,
        dataset.class_names,
        novelty_threshold=novelty_threshold,
        unusable=select_unusable_issues(dataset, validation.variants, depends_on_color),
        task=dataset.encoding.task,
        thresholds=thresholds,
    )


def _is_color_dependent(context: StageContext, val_features: Tensor) -> bool:
    model, dataset, validation = context.model, context.dataset, context.validation
    if not context.policy.class_magnitudes[0][INFRARED]:
        return True
    if validation.has_label_confusion(compute_logits(model, val_features), INFRARED):
        return True
    if validation.image_count >= _MIN_COLOR_CHECK_IMAGES:
        return False
    # Too few validation images cannot show a confusion, so training images are checked too.
    indices = subsample_evenly(dataset.train_indices.tolist(), 2 * _MIN_COLOR_CHECK_IMAGES)
    variants = [Variant(index, {INFRARED: 1.0}, seed=index) for index in indices]
    variants += create_unaugmented_variants(indices)
    logits = compute_logits(model, extract_features(model, dataset.image_cache, variants))
    infrared_logits, original_logits = logits.chunk(2)
    targets = encode_targets(dataset, indices)
    return validation.objective.has_label_confusion(infrared_logits, original_logits, targets)
