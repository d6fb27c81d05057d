"""The task definitions. `TASKS` selects everything in training that depends on the task."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from clf_runtime.dataset.manifest import DatasetManifest
from clf_runtime.errors import OptionError
from clf_runtime.spec import InputSpec
from clf_train.anomaly.report import build_anomaly_report
from clf_train.anomaly.training import resolve_anomaly_input, train_anomaly_model
from clf_train.checkpoint import Checkpoint
from clf_train.data.dataset import TargetEncoding
from clf_train.data.image_statistics import ImageStatistics
from clf_train.data.target_encoding import (
    ANOMALY_ENCODING,
    MULTI_LABEL_ENCODING,
    SINGLE_LABEL_ENCODING,
)
from clf_train.evaluation.model_comparison import load_replaced_checkpoint
from clf_train.options import Options
from clf_train.report.interface import ReportInputs, TrainingReport
from clf_train.report.multi_label import build_multi_label_report
from clf_train.report.single_label import build_single_label_report
from clf_train.training.context import TaskContext
from clf_train.training.distributed import run_local_primary_first
from clf_train.training.objectives import MultiLabelObjective, Objective, SingleLabelObjective
from clf_train.training.recipe import resolve_recipe
from clf_train.training.stages import train_classifier

# Bilinear interpolation reads every source pixel up to a ratio of 2, and nine in ten up to this
# one, which covers the last step of 1080p and 12 MP images at 224 px.
_SUPERSAMPLING_RATIO = 2.25


@dataclass(frozen=True)
class ClassificationTask:
    objective: Objective
    build_report: Callable[[ReportInputs], TrainingReport]

    def resolve_input_spec(
        self, manifest: DatasetManifest, statistics: ImageStatistics, options: Options
    ) -> InputSpec:
        size = resolve_recipe(options, statistics).size
        return InputSpec(
            size,
            size,
            options.fit,
            sample_range=statistics.sample_range,
            supersampling_ratio=_SUPERSAMPLING_RATIO,
        )

    def train_model(self, context: TaskContext) -> tuple[Checkpoint, TrainingReport]:
        result = train_classifier(context, self.objective)
        checkpoint, recipe = result.checkpoint, result.recipe
        replaced = load_replaced_checkpoint(Path(context.options.out), recipe.arch)
        inputs = ReportInputs(checkpoint, replaced, context.dataset, context.issues, recipe, result)
        return checkpoint, self.build_report(inputs)


class AnomalyTask:
    resolve_input_spec = staticmethod(resolve_anomaly_input)

    def train_model(self, context: TaskContext) -> tuple[Checkpoint, TrainingReport]:
        if context.base_checkpoint:
            raise OptionError(
                f"--weights {context.options.weights} is a classifier, and anomaly detection "
                "cannot continue from it; remove --weights, or add images of another class"
            )
        with run_local_primary_first():
            checkpoint, results = train_anomaly_model(context)
        return checkpoint, build_anomaly_report(results, context.issues)


TrainingTask = ClassificationTask | AnomalyTask

TASKS: dict[TargetEncoding, TrainingTask] = {
    SINGLE_LABEL_ENCODING: ClassificationTask(SingleLabelObjective(), build_single_label_report),
    MULTI_LABEL_ENCODING: ClassificationTask(MultiLabelObjective(), build_multi_label_report),
    ANOMALY_ENCODING: AnomalyTask(),
}
