// Decodes the volume that volume.py packed, and extracts planes from it.
// A point is [z from the head, y, x], all in pixels of an axial image.

const LABEL_ARRAY_TYPES = { 1: Uint8Array, 2: Uint16Array, 4: Uint32Array };
// In-plane offsets around a click on a projection, nearest first.
const SEARCH_OFFSETS = [0, -3, 3, -6, 6]
  .flatMap((dy, _, offsets) => offsets.map((dx) => [dy, dx]))
  .sort((a, b) => Math.hypot(...a) - Math.hypot(...b));

const clamp = (value, low, high) => Math.max(low, Math.min(high, value));
const getPlaneAxes = (normalAxis) => [0, 1, 2].filter((axis) => axis !== normalAxis);

// Tests a packed label; see layers.py.
function isInLayer(label, { bits, minValue, maxValue }) {
  const value = label & bits;
  return value >= minValue && value <= maxValue;
}

class Volume {
  // `data` is `Viewer.to_dict` of viewer.py, and `base64` is `PackedVolume.content`.
  static async decode(data, base64) {
    const text = atob(base64);
    const bytes = new Uint8Array(text.length);
    for (let index = 0; index < text.length; index++) bytes[index] = text.charCodeAt(index);
    let offset = 0;
    const readBlob = (length) => new Blob([bytes.subarray(offset, (offset += length))]);
    const [, height, width] = data.size;
    const LabelArray = LABEL_ARRAY_TYPES[data.bytesPerLabel];
    const context = new OffscreenCanvas(width, height).getContext("2d", { willReadFrequently: true });

    async function decodeSlice(slice) {
      const [jpeg, deflated] = slice.byteLengths.map(readBlob);
      const bitmap = await createImageBitmap(jpeg);
      context.drawImage(bitmap, 0, 0);
      bitmap.close();
      const rgba = context.getImageData(0, 0, width, height).data;
      const codes = new Uint8Array(width * height);
      for (let index = 0; index < codes.length; index++) codes[index] = rgba[4 * index];
      const inflated = new Response(deflated.stream().pipeThrough(new DecompressionStream("deflate")));
      return { ...slice, codes, labels: new LabelArray(await inflated.arrayBuffer()) };
    }
    return new Volume(data, await Promise.all(data.slices.map(decodeSlice)));
  }

  constructor(data, slices) {
    Object.assign(this, data, { slices });
  }

  // Returns the index into `slices` of the slice nearest to `z`.
  findSliceIndex(z) {
    const { slices } = this;
    return slices.findIndex((slice, index) => !slices[index + 1] || 2 * z <= slice.z + slices[index + 1].z);
  }

  // Returns the voxel center nearest to a point.
  snapToVoxel([z, ...inPlane]) {
    const centers = inPlane.map((value, index) => clamp(Math.floor(value), 0, this.size[index + 1] - 1) + 0.5);
    return [this.slices[this.findSliceIndex(z)].z, ...centers];
  }

  getLabel([z, y, x]) {
    return this.slices[this.findSliceIndex(z)].labels[Math.floor(y) * this.size[2] + Math.floor(x)];
  }

  // Returns the lobe value of a packed label: 0 outside the lobes.
  getLobe(label) {
    return (label & this.lobeBits) >> this.lobeShift;
  }

  // Returns { width, height, codes, labels } of the plane through `point` that is normal to `axis`.
  extractPlane(axis, point) {
    const [height, rowCount, columnCount] = this.size;
    if (axis === 0) return { width: columnCount, height: rowCount, ...this.slices[this.findSliceIndex(point[0])] };
    const line = Math.floor(point[axis]);
    const [width, start, stride] = axis === 1 ? [columnCount, line * columnCount, 1] : [rowCount, line, columnCount];
    const codes = new Uint8ClampedArray(width * height);
    const labels = new LABEL_ARRAY_TYPES[this.bytesPerLabel](width * height);
    for (let y = 0, sliceIndex = 0; y < height; y++) {
      while (sliceIndex < this.slices.length - 2 && this.slices[sliceIndex + 1].z < y + 0.5) sliceIndex++;
      const [upper, lower] = this.slices.slice(sliceIndex, sliceIndex + 2);
      const weight = clamp((y + 0.5 - upper.z) / (lower.z - upper.z), 0, 1);
      const nearest = weight < 0.5 ? upper : lower;
      for (let x = 0, source = start; x < width; x++, source += stride) {
        codes[y * width + x] = upper.codes[source] * (1 - weight) + lower.codes[source] * weight;
        labels[y * width + x] = nearest.labels[source];
      }
    }
    return { width, height, codes, labels };
  }

  // Resolves a click on a projection along `axis`: returns the middle of the longest run of lesion
  // on a ray through or near `point`, or else of any projected layer.
  findLesionOnRay(axis, point) {
    const coordinates = axis === 0
      ? this.slices.map((slice) => slice.z)
      : Array.from({ length: this.size[axis] }, (_, index) => index + 0.5);
    const [yAxis, xAxis] = getPlaneAxes(axis);
    const projectedLayers = this.layers.filter((layer) => !layer.isOptional);
    for (const layers of [projectedLayers.filter((layer) => layer.isLesion), projectedLayers]) {
      for (const [dy, dx] of SEARCH_OFFSETS) {
        const origin = point.with(yAxis, point[yAxis] + dy).with(xAxis, point[xAxis] + dx);
        const ray = coordinates.map((coordinate) => this.snapToVoxel(origin.with(axis, coordinate)));
        const labels = ray.map((voxel) => this.getLabel(voxel));
        const index = findLongestRunCenter(labels.map((label) => layers.some((layer) => isInLayer(label, layer))));
        if (index !== null) return ray[index];
      }
    }
    return point;
  }
}

// Returns the middle index of the longest run of true values, or null if there is none.
function findLongestRunCenter(flags) {
  let [center, maxLength, length] = [null, 0, 0];
  flags.forEach((flag, index) => {
    length = flag ? length + 1 : 0;
    if (length > maxLength) [center, maxLength] = [index - (length >> 1), length];
  });
  return center;
}
