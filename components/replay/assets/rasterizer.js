// A triangle rasterizer with a depth buffer. It needs no WebGL, which remote and headless browsers often lack.

class Rasterizer {
  constructor(width, height) {
    this.image = new ImageData(width, height);
    this.depths = new Float32Array(width * height);
  }

  clear() {
    this.image.data.fill(0);
    this.depths.fill(Infinity);
  }

  // `corners` are three points [x, y, depth], and `intensities` scale the RGB `color` at each. Back faces are skipped.
  drawTriangle(corners, intensities, [red, green, blue]) {
    const [a, b, c] = corners, { width, height, data } = this.image, { depths } = this;
    const determinant = (b[0] - a[0]) * (c[1] - a[1]) - (b[1] - a[1]) * (c[0] - a[0]);
    if (determinant > -1e-3) return;
    const computeSlopes = (first, second) => [
      (first * (c[1] - a[1]) - second * (b[1] - a[1])) / determinant,
      (second * (b[0] - a[0]) - first * (c[0] - a[0])) / determinant,
    ];
    const [depthPerX, depthPerY] = computeSlopes(b[2] - a[2], c[2] - a[2]);
    const [intensityA, intensityB, intensityC] = intensities;
    const [intensityPerX, intensityPerY] = computeSlopes(intensityB - intensityA, intensityC - intensityA);
    const [top, middle, bottom] = corners.toSorted((first, second) => first[1] - second[1]);
    for (let y = Math.max(0, Math.ceil(top[1])); y < Math.min(height, bottom[1]); y++) {
      const longX = intersectEdge(top, bottom, y);
      const shortX = y < middle[1] ? intersectEdge(top, middle, y) : intersectEdge(middle, bottom, y);
      const endX = Math.min(width, Math.max(longX, shortX));
      for (let x = Math.max(0, Math.ceil(Math.min(longX, shortX))); x < endX; x++) {
        const pixel = y * width + x, depth = a[2] + depthPerX * (x - a[0]) + depthPerY * (y - a[1]);
        if (depth >= depths[pixel]) continue;
        const intensity = intensityA + intensityPerX * (x - a[0]) + intensityPerY * (y - a[1]);
        depths[pixel] = depth;
        data[4 * pixel] = red * intensity;
        data[4 * pixel + 1] = green * intensity;
        data[4 * pixel + 2] = blue * intensity;
        data[4 * pixel + 3] = 255;
      }
    }
  }
}

function intersectEdge(start, end, y) {
  return start[0] + ((end[0] - start[0]) * (y - start[1])) / (end[1] - start[1]);
}
