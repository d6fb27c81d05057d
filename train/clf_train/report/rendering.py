"""HTML rendering, and the image cards that the reports of all tasks use."""

from typing import Any, NamedTuple

import jinja2
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from clf_runtime.console import escape_control_characters
from clf_runtime.dataset.issues import DatasetIssue
from clf_runtime.images.encode import encode_data_url
from clf_runtime.images.heatmap import overlay_heatmap
from clf_runtime.images.resize import create_thumbnail
from clf_runtime.postprocessing import normalize_heatmap
from clf_runtime.spec import ModelSpec
from clf_train.data.dataset import Dataset
from clf_train.data.sampling import Indices
from clf_train.evaluation.metrics import Evaluation
from clf_train.report.interface import ReportInputs
from clf_train.report.validation_scope import describe_validation_limit

SPLIT_TITLES = {"val": "validation", "test": "test"}
CARD_IMAGE_SIZE = 224
MAX_GALLERY_CARDS = 24

_MAX_ILLUSTRATED_CASES = 12
_TOP_LABEL_COUNT = 5


class ImageCard(NamedTuple):
    image_url: str
    heatmap_url: str | None
    path: str
    label: str


def render_report(
    template_name: str,
    dataset: Dataset,
    spec: ModelSpec,
    issues: list[DatasetIssue],
    **context: Any,
) -> bytes:
    """Render a self-contained page, in which every value is escaped."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("clf_train.report", "templates"),
        undefined=jinja2.StrictUndefined,
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: escape_control_characters(value) if type(value) is str else value,
    )
    index_by_name = {sample.name: index for index, sample in enumerate(dataset.manifest.samples)}
    card_groups = [
        [
            [create_card(index_by_name[name], dataset, spec) for name in case.files]
            for case in issue.cases[:_MAX_ILLUSTRATED_CASES]
            if case.files
        ]
        for issue in issues
    ]
    html = environment.get_template(template_name).render(
        labels=spec.labels,
        train_image_count=len(dataset.train_indices),
        layout_description=dataset.manifest.layout_description,
        issues=list(zip(issues, card_groups, strict=True)),
        split_titles=SPLIT_TITLES,
        validation_limit=describe_validation_limit(dataset),
        **context,
    )
    return html.encode(errors="replace")


def create_card(
    sample_index: int, dataset: Dataset, spec: ModelSpec, heatmap: Tensor | None = None
) -> ImageCard:
    pixels = create_thumbnail(dataset.image_cache.read_input(sample_index), CARD_IMAGE_SIZE)
    heatmap_url = None
    if heatmap is not None:
        heatmap_url = encode_data_url(
            overlay_heatmap(pixels, normalize_heatmap(heatmap.numpy(), spec))
        )
    label = dataset.format_labels(sample_index, spec.labels)
    return ImageCard(
        encode_data_url(pixels), heatmap_url, dataset.get_relative_path(sample_index), label
    )


@torch.no_grad()
def create_misclassification_cards(
    inputs: ReportInputs,
    validation: Evaluation,
    ranked_rows: Indices,
    pinned_labels: NDArray[np.bool_] | None = None,
) -> list[tuple[ImageCard, list[tuple[str, float, bool]]]]:
    """Pair the card of each misclassified row with its top (label, probability, is_target).

    `pinned_labels` is a multi-hot array of labels to list first, regardless of their probability.
    """
    dataset, model, spec = inputs.dataset, inputs.checkpoint.model, inputs.checkpoint.spec
    rows = ranked_rows[~validation.is_correct[ranked_rows]][:MAX_GALLERY_CARDS]
    sample_indices, probabilities = dataset.val_indices[rows], validation.probabilities.numpy()
    priorities = probabilities if pinned_labels is None else probabilities + pinned_labels
    heatmaps = [None] * len(rows)
    if len(rows) and model.grad_cam:
        batch = np.stack([dataset.image_cache.read_input(index) for index in sample_indices])
        outputs = model(model.normalize_pixels(torch.from_numpy(batch)))
        heatmaps = outputs[model.output_names.index("heat")].cpu()
    cards = []
    for row, sample_index, heatmap in zip(rows, sample_indices, heatmaps, strict=True):
        targets = dataset.label_indices[sample_index]
        top_labels = [
            (spec.labels[index], float(probabilities[row, index]), index in targets)
            for index in np.argsort(-priorities[row])[:_TOP_LABEL_COUNT]
        ]
        cards.append((create_card(sample_index, dataset, spec, heatmap), top_labels))
    return cards
