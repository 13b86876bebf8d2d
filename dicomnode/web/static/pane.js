// One plane of the viewer: its slice, its outlines and its slider.
import { Gestures } from "./gestures.js";

export class Pane {
  picture = document.createElement("canvas");

  constructor(viewer, element) {
    Object.assign(this, { viewer, element, name: element.dataset.plane });
    this.plane = viewer.scene.planes[this.name];
    this.canvas = element.querySelector("canvas");
    this.slider = element.querySelector("input");
    this.slider.max = this.plane.positions_mm.length - 1;
    this.slider.oninput = () => this.goTo(Number(this.slider.value));
    element.querySelectorAll(".side").forEach((side, i) => (side.textContent = this.plane.sides[i]));
    for (const button of element.querySelectorAll("[data-step]")) {
      button.onclick = () => this.step(Number(button.dataset.step));
    }
    new Gestures(this);
    new ResizeObserver(() => viewer.draw()).observe(this.canvas);
  }

  get wanted() {
    const mm = this.viewer.point[this.plane.axes[2]];
    const away = this.plane.positions_mm.map((position) => Math.abs(position - mm));
    return away.indexOf(Math.min(...away));
  }

  goTo(index) {
    this.viewer.point[this.plane.axes[2]] = this.plane.positions_mm[index];
    this.viewer.moved();
  }

  step(slices) {
    this.goTo(Math.min(Math.max(this.wanted + slices, 0), this.plane.positions_mm.length - 1));
  }

  // One request at a time: slices that were scrolled past meanwhile are skipped.
  async follow() {
    this.slider.value = this.wanted;
    if (this.busy) return;
    this.busy = true;
    try {
      while (this.slice?.index !== this.wanted) {
        this.slice = await this.viewer.fetchSlice(this.name, this.wanted);
        this.viewer.report(null);
        this.viewer.draw();
      }
    } catch (error) {
      this.viewer.report(error);
    }
    this.busy = false;
  }

  // From the plane's millimetres to the canvas's CSS pixels.
  get transform() {
    const { centre, extent, zoom } = this.viewer;
    const [across, down] = this.plane.axes;
    const { clientWidth: width, clientHeight: height } = this.canvas;
    const scale = zoom * Math.min(width / extent[across], height / extent[down]);
    return new DOMMatrix()
      .translate(width / 2, height / 2)
      .scale(...this.plane.steps_mm.map((step) => Math.sign(step) * scale))
      .translate(-centre[across], -centre[down]);
  }

  millimetres(place) {
    const point = this.transform.inverse().transformPoint(place);
    return [point.x, point.y];
  }

  // Brings what lies under one place of the canvas to another, and zooms about it.
  drag(from, to, factor = 1) {
    const held = this.millimetres(from);
    this.viewer.magnify(factor);
    const now = this.millimetres(to);
    for (const i of [0, 1]) this.viewer.centre[this.plane.axes[i]] += held[i] - now[i];
  }

  pointAt(place) {
    const mm = this.millimetres(place);
    for (const i of [0, 1]) this.viewer.point[this.plane.axes[i]] = mm[i];
    this.viewer.moved();
  }

  probe(place) {
    if (!this.slice) return;
    const { corner_mm, steps_mm } = this.plane;
    const { width, height, hu } = this.slice;
    const [column, row] = this.millimetres(place).map((mm, i) =>
      Math.round((mm - corner_mm[i]) / steps_mm[i]),
    );
    const inside = column >= 0 && column < width && row >= 0 && row < height;
    this.viewer.root.querySelector("output").value = inside ? `${hu[row * width + column]} HU` : "";
  }

  // Windows the slice into `picture`, and returns what that depends on.
  paint() {
    const { width, height, hu } = this.slice;
    const span = Math.max(Number(this.viewer.width.value), 1);
    const low = Number(this.viewer.level.value) - span / 2;
    const state = `${this.slice.index} ${low} ${span}`;
    if (state === this.painted) return state;
    this.painted = state;
    const image = new ImageData(width, height);
    const bytes = image.data.fill(255);
    for (let i = 0; i < hu.length; i++) {
      bytes[4 * i] = bytes[4 * i + 1] = bytes[4 * i + 2] = ((hu[i] - low) * 255) / span;
    }
    Object.assign(this.picture, { width, height }).getContext("2d").putImageData(image, 0, 0);
    return state;
  }

  draw() {
    if (!this.slice) return;
    const { canvas, plane, slice, viewer, transform, element } = this;
    const [u, v] = plane.axes.map((axis) => viewer.point[axis]);
    const { x, y } = transform.transformPoint({ x: u, y: v });
    if (viewer.crosshair) element.querySelector(".crosshair").style.translate = `${x}px ${y}px`;
    const view = new DOMMatrix().scale(devicePixelRatio).multiply(transform);
    const state = JSON.stringify([this.paint(), String(view), ...viewer.hidden]);
    if (state === this.drawn) return;
    this.drawn = state;
    canvas.width = canvas.clientWidth * devicePixelRatio;
    canvas.height = canvas.clientHeight * devicePixelRatio;
    const pen = canvas.getContext("2d");
    pen.setTransform(view.translate(...plane.corner_mm).scale(...plane.steps_mm));
    pen.drawImage(this.picture, -0.5, -0.5);
    pen.setTransform(view);
    this.drawOutlines(pen, devicePixelRatio / Math.abs(view.a));
    const mm = plane.positions_mm[slice.index].toFixed(1);
    element.querySelector(".place").textContent = `${"xyz"[plane.axes[2]]} = ${mm} mm`;
    element.dataset.index = slice.index;
  }

  drawOutlines(pen, pixelMm) {
    const { only } = this.element.dataset;
    Object.assign(pen, { lineWidth: 2 * pixelMm, lineJoin: "round" });
    // Short outlines lie on top, so that neither the brain nor a union hides what it borders on.
    const length = ([, lines]) => lines.reduce((sum, line) => sum + line.length, 0);
    const outlines = [...this.slice.outlines_mm.entries()].sort((a, b) => length(b) - length(a));
    for (const [number, lines] of outlines) {
      const { key, colour } = this.viewer.scene.structures[number];
      if (this.viewer.hidden.has(key) || (only && Number(only) !== number)) continue;
      pen.strokeStyle = colour;
      pen.stroke(new Path2D(lines.map((line) => `M${line.join(" ")}Z`).join("")));
    }
  }
}
