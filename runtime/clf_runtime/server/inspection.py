"""An image at viewing size with the active model's prediction, for the web UI's viewer."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from fastapi import Depends, Query

from clf_runtime.classifier import Classifier
from clf_runtime.images.decode import decode_image, read_oriented_shape
from clf_runtime.images.encode import encode_data_url
from clf_runtime.images.heatmap import overlay_heatmap, project_heatmap
from clf_runtime.images.resize import create_thumbnail

MAX_SIZE = 8192

# One thread bounds the memory that large images take.
_EXECUTOR = ThreadPoolExecutor(max_workers=1)


class InspectionOptions(NamedTuple):
    max_size: int
    has_heatmap: bool


async def _parse_options(
    size: Annotated[int, Query(ge=16, le=MAX_SIZE)] = 1600, heat: bool = False
) -> InspectionOptions:
    return InspectionOptions(size, heat)


Options = Annotated[InspectionOptions, Depends(_parse_options)]


def inspect_image(
    source: Path | bytes, classifier: Classifier | None, options: InspectionOptions
) -> dict[str, Any]:
    """`image` is a data URL, and `width` and `height` are those of `source`."""
    return _EXECUTOR.submit(_build_inspection, source, classifier, options).result()


def _build_inspection(
    source: Path | bytes, classifier: Classifier | None, options: InspectionOptions
) -> dict[str, Any]:
    size, record = options.max_size, None
    pixels = create_thumbnail(decode_image(source, (size, size)), size)
    if classifier:
        (prediction,) = classifier.predict_batch([classifier.preprocess_image(source, False, True)])
        record = prediction.to_record() | {"state": prediction.state}
        if options.has_heatmap and (coarse_heatmap := prediction.coarse_heatmap) is not None:
            heatmap = project_heatmap(
                coarse_heatmap, classifier.spec.input, classifier.region, *pixels.shape[:2]
            )
            pixels = overlay_heatmap(pixels, heatmap)
    height, width = read_oriented_shape(source)
    return {"image": encode_data_url(pixels), "width": width, "height": height, "record": record}
