// Hints about the number of samples in each class.

import { formatCount } from "./dom.js";

// `unknown` works from the first number, and accuracy is measured usefully from the second.
const MIN_SAMPLE_COUNT = 20;
const RECOMMENDED_SAMPLE_COUNT = 100;
// Training takes four frames a second from a video, and few videos are under five seconds.
const IMAGES_PER_VIDEO = 20;
const MAX_LISTED_CLASSES = 4;

const estimateSampleCount = ({ image_count, video_count }) => image_count + IMAGES_PER_VIDEO * video_count;
export const formatSampleCounts = ({ image_count, video_count }) => image_count.toLocaleString() + (video_count ? ` + ${formatCount(video_count, "clip")}` : "");

const isAnomalyDataset = (classes) => classes.length === 1 && classes[0].is_normal;

export function getSampleCountHint(allClasses) {
  // A class with only held-out images, such as the defects of an anomaly dataset, needs no more.
  const classes = allClasses.filter(({ split_counts }) => split_counts.train || !(split_counts.val || split_counts.test));
  if (classes.length < 2 && !isAnomalyDataset(classes)) {
    return `Add two or more classes, with ${MIN_SAMPLE_COUNT} images of each to start and ${RECOMMENDED_SAMPLE_COUNT} for a model to trust. One class named good finds anomalies.`;
  }
  const listClassesBelow = (minCount) => classes.filter((item) => estimateSampleCount(item) < minCount);
  const deficits = listClassesBelow(MIN_SAMPLE_COUNT).map((item) => `${MIN_SAMPLE_COUNT - estimateSampleCount(item)} more of ${item.label}`);
  const remainder = deficits.length > MAX_LISTED_CLASSES ? `, and more of ${deficits.length - MAX_LISTED_CLASSES} others` : "";
  if (deficits.length) return `To start, add ${deficits.slice(0, MAX_LISTED_CLASSES).join(", ")}${remainder}.`;
  if (listClassesBelow(RECOMMENDED_SAMPLE_COUNT).length) return `Enough to train. For a model to trust, gather ${RECOMMENDED_SAMPLE_COUNT} of each, from other sides and in other light.`;
  return "Enough to train. The images that help most now are those that the model is unsure of.";
}
