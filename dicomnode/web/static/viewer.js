// Contours over a CT. Everything is placed in patient millimetres; the node says how planes lie.
import { ask } from "./ask.js";

const CLICK_PX = 4;
// A wheel's notch moves one slice; a touchpad sends many smaller steps.
const WHEEL_STEP = 40;

export async function startViewer(root) {
  const viewer = new Viewer(root);
  try {
    viewer.open(await (await ask(root.dataset.scene)).json());
  } catch (error) {
    viewer.report(error);
    root.classList.add("broken");
  }
}

class Viewer {
  hidden = new Set();
  zoom = 1;

  constructor(root) {
    this.root = root;
    this.level = root.querySelector("[name=level]");
    this.width = root.querySelector("[name=width]");
  }

  open(scene) {
    const [low, high] = scene.focus_mm;
    this.scene = scene;
    this.centre = low.map((mm, axis) => (mm + high[axis]) / 2);
    this.extent = low.map((mm, axis) => Math.max(high[axis] - mm, 1));
    this.point = [...this.centre];
    this.panes = [...this.root.querySelectorAll(".pane")].map((pane) => new Pane(this, pane));
    this.crosshair = new Set(this.panes.map((pane) => pane.name)).size > 1;
    if (this.crosshair && scene.structures.length) {
      this.point = [0, 1, 2].map((axis) => median(scene.structures.map((s) => s.centre_mm[axis])));
    }
    for (const button of this.root.querySelectorAll(".presets button")) {
      const { zoom, level, width } = button.dataset;
      button.onclick = () => (zoom ? this.magnify(zoom) : this.setWindow(level, width));
    }
    this.level.oninput = this.width.oninput = () => this.draw();
    this.root.querySelector(".organs")?.append(...scene.structures.map(this.legend, this));
    if (!this.crosshair) this.panes[0].canvas.focus({ preventScroll: true });
    this.moved();
  }

  legend(structure, number) {
    const [item, box, name] = ["li", "input", "button"].map((tag) => document.createElement(tag));
    Object.assign(box, { type: "checkbox", checked: true, ariaLabel: structure.name });
    box.style.accentColor = structure.colour;
    box.onchange = () => {
      this.hidden[box.checked ? "delete" : "add"](number);
      this.draw();
    };
    name.textContent = structure.name;
    name.onclick = () => {
      this.point = [...structure.centre_mm];
      if (this.zoom > 1) this.centre = [...this.point];
      this.moved();
    };
    item.append(box, name);
    return item;
  }

  setWindow(level, width) {
    this.level.value = Math.round(level);
    this.width.value = Math.max(Math.round(width), 1);
    this.draw();
  }

  magnify(factor) {
    this.zoom = Math.min(Math.max(this.zoom * factor, 0.25), 12);
    this.draw();
  }

  moved() {
    this.panes.forEach((pane) => pane.follow());
    this.draw();
  }

  draw() {
    this.frame ??= requestAnimationFrame(() => {
      this.frame = null;
      this.panes.forEach((pane) => pane.draw());
      if (this.panes.every((pane) => pane.slice)) {
        this.root.querySelectorAll(".answers button").forEach((one) => (one.disabled = false));
      }
    });
  }

  // Panes side by side show one slice, and share its request.
  fetchSlice(plane, index) {
    const address = `${this.root.dataset.scene}/${plane}/${index}`;
    if (this.request?.address !== address) {
      const slice = readSlice(address, index).finally(() => (this.request = null));
      this.request = { address, slice };
    }
    return this.request.slice;
  }

  report(error) {
    const banner = this.root.querySelector(".fault");
    banner.textContent = error?.message ?? "";
    banner.hidden = !error;
  }
}

function median(values) {
  return values.sort((a, b) => a - b)[Math.floor(values.length / 2)];
}

async function readSlice(address, index) {
  const buffer = await (await ask(address)).arrayBuffer();
  const end = 4 + new DataView(buffer).getUint32(0, true);
  const facts = JSON.parse(new TextDecoder().decode(buffer.slice(4, end)));
  return { ...facts, index, hu: new Int16Array(buffer.slice(end)) };
}

class Pane {
  picture = document.createElement("canvas");
  wheel = 0;

  constructor(viewer, element) {
    Object.assign(this, { viewer, element, name: element.dataset.plane });
    this.plane = viewer.scene.planes[this.name];
    this.canvas = element.querySelector("canvas");
    this.slider = element.querySelector("input");
    this.slider.max = this.plane.positions_mm.length - 1;
    this.slider.oninput = () => this.goTo(Number(this.slider.value));
    element.querySelectorAll(".side").forEach((side, i) => (side.textContent = this.plane.sides[i]));
    this.canvas.addEventListener("wheel", (event) => this.onWheel(event), { passive: false });
    this.canvas.onkeydown = (event) => this.onKey(event);
    this.canvas.oncontextmenu = (event) => event.preventDefault();
    this.canvas.onpointerdown = (event) => {
      this.canvas.setPointerCapture(event.pointerId);
      this.drag = { x: event.offsetX, y: event.offsetY, travelled: 0 };
    };
    this.canvas.onpointermove = (event) => (this.drag ? this.onDrag(event) : this.probe(event));
    this.canvas.onpointerup = (event) => this.onRelease(event);
    this.canvas.onpointercancel = () => (this.drag = null);
    new ResizeObserver(() => viewer.draw()).observe(this.canvas);
  }

  get wanted() {
    const mm = this.viewer.point[this.plane.axes[2]];
    const away = this.plane.positions_mm.map((position) => Math.abs(position - mm));
    return away.indexOf(Math.min(...away));
  }

  goTo(index) {
    const mm = this.plane.positions_mm[index];
    if (mm === undefined) return;
    this.viewer.point[this.plane.axes[2]] = mm;
    this.viewer.moved();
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

  millimetres(x, y) {
    const point = this.transform.inverse().transformPoint({ x, y });
    return [point.x, point.y];
  }

  onWheel(event) {
    event.preventDefault();
    if (event.ctrlKey) return this.viewer.magnify(event.deltaY < 0 ? 1.1 : 1 / 1.1);
    this.wheel += event.deltaMode ? event.deltaY * WHEEL_STEP : event.deltaY;
    if (Math.abs(this.wheel) < WHEEL_STEP) return;
    this.goTo(this.wanted - Math.sign(this.wheel));
    this.wheel = 0;
  }

  onKey(event) {
    const step = { ArrowUp: 1, ArrowDown: -1, PageUp: 5, PageDown: -5 }[event.key];
    if (!step) return;
    event.preventDefault();
    this.goTo(this.wanted + step);
  }

  onDrag({ offsetX: x, offsetY: y, buttons }) {
    const { viewer, drag } = this;
    const [dx, dy] = [x - drag.x, y - drag.y];
    if (buttons & 2) {
      viewer.setWindow(Number(viewer.level.value) - 2 * dy, Number(viewer.width.value) + 4 * dx);
    } else {
      const [from, to] = [this.millimetres(drag.x, drag.y), this.millimetres(x, y)];
      for (const i of [0, 1]) viewer.centre[this.plane.axes[i]] -= to[i] - from[i];
      viewer.draw();
    }
    this.drag = { x, y, travelled: drag.travelled + Math.hypot(dx, dy) };
  }

  onRelease(event) {
    if (event.button === 0 && this.drag?.travelled < CLICK_PX) {
      const place = this.millimetres(event.offsetX, event.offsetY);
      for (const i of [0, 1]) this.viewer.point[this.plane.axes[i]] = place[i];
      this.viewer.moved();
    }
    this.drag = null;
  }

  probe(event) {
    if (!this.slice) return;
    const { corner_mm, steps_mm } = this.plane;
    const { width, height, hu } = this.slice;
    const [column, row] = this.millimetres(event.offsetX, event.offsetY).map((mm, i) =>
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
    const state = [this.paint(), view, ...viewer.hidden].join();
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
    this.slice.outlines_mm.forEach((lines, number) => {
      if (this.viewer.hidden.has(number) || (only && Number(only) !== number)) return;
      pen.strokeStyle = this.viewer.scene.structures[number].colour;
      pen.stroke(new Path2D(lines.map((line) => `M${line.join(" ")}Z`).join("")));
    });
  }
}
