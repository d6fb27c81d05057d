// npm install
// node classify.mjs models/model.onnx a.jpg b.jpg
// For a model whose fit is `stretch`, which is the default. docs/format.md specifies the resize.

import { readFileSync } from "node:fs";
import ort from "onnxruntime-node";
import sharp from "sharp";

/** Returns the two source indices around an output pixel's center, and the second one's weight. */
function findNeighbors(outputIndex, step, sourceLength) {
  const position = Math.min(Math.max((outputIndex + 0.5) * step - 0.5, 0), sourceLength - 1);
  return [Math.floor(position), Math.ceil(position), position % 1];
}

/** Bilinear interpolation between pixel centers. A step of 2 averages pairs of pixels. */
function interpolateImage(image, width, height, stepX = image.width / width, stepY = image.height / height) {
  const readSample = (row, column, channel) => image.pixels[(row * image.width + column) * 3 + channel];
  const pixels = new Uint8ClampedArray(width * height * 3);
  for (let y = 0; y < height; y++) {
    const [top, bottom, weightY] = findNeighbors(y, stepY, image.height);
    for (let x = 0; x < width; x++) {
      const [left, right, weightX] = findNeighbors(x, stepX, image.width);
      for (let channel = 0; channel < 3; channel++) {
        const upper = readSample(top, left, channel) * (1 - weightX) + readSample(top, right, channel) * weightX;
        const lower = readSample(bottom, left, channel) * (1 - weightX) + readSample(bottom, right, channel) * weightX;
        pixels[(y * width + x) * 3 + channel] = Math.round(upper * (1 - weightY) + lower * weightY);
      }
    }
  }
  return { pixels, width, height };
}

function downsampleImage(image, factorX, factorY) {
  return interpolateImage(image, Math.ceil(image.width / factorX), Math.ceil(image.height / factorY), factorX, factorY);
}

function resizeImage(image, input) {
  const { width, height } = input;
  const [ratioX, ratioY] = [image.width / width, image.height / height];
  if (ratioX === 1 && ratioY === 1) return image;
  if (ratioX >= 2 && ratioY >= 2) return resizeImage(downsampleImage(image, 2, 2), input);
  if (ratioX > 3 || ratioY > 3) {
    return resizeImage(downsampleImage(image, ratioX > 3 ? 2 : 1, ratioY > 3 ? 2 : 1), input);
  }
  if (Math.max(ratioX, ratioY) <= (input.supersampling_ratio ?? 1)) return interpolateImage(image, width, height);
  return interpolateImage(interpolateImage(image, 2 * width, 2 * height), width, height);
}

const [modelPath, ...imagePaths] = process.argv.slice(2);
const { labels, input } = JSON.parse(readFileSync(modelPath.replace(/(\.int8|\.fp16)?\.onnx$/, ".spec.json")));
const session = await ort.InferenceSession.create(modelPath);
for (const imagePath of imagePaths) {
  const oriented = sharp(imagePath, { ignoreIcc: true }).rotate().flatten({ background: "white" }).toColorspace("srgb");
  const { data, info } = await oriented.raw().toBuffer({ resolveWithObject: true });
  const resized = resizeImage({ pixels: data, width: info.width, height: info.height }, input);
  const pixels = new ort.Tensor("uint8", Uint8Array.from(resized.pixels), [1, input.height, input.width, 3]);
  const { probabilities } = await session.run({ pixels });
  console.log(labels[probabilities.data.indexOf(Math.max(...probabilities.data))]);
}
