// Contours over a CT. Everything is placed in patient millimetres; the node says how planes lie.
import { ask } from "./ask.js";
import { fillLegend } from "./legend.js";
import { Pane } from "./pane.js";
import { keepView, recallView } from "./views.js";

// A question is in view for this long before it can be answered. So the second of two clicks on
// the last question's button finds it disabled.
const LOOK_MS = 1500;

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
  // The keys of the structures that are not drawn.
  hidden = new Set();

  constructor(root) {
    this.root = root;
    this.level = root.querySelector("[name=level]");
    this.width = root.querySelector("[name=width]");
  }

  open(scene) {
    this.scene = scene;
    this.panes = [...this.root.querySelectorAll(".pane")].map((pane) => new Pane(this, pane));
    this.crosshair = new Set(this.panes.map((pane) => pane.name)).size > 1;
    for (const button of this.root.querySelectorAll(".presets button")) {
      const { zoom, level, width } = button.dataset;
      button.onclick = () => (zoom ? this.magnify(zoom) : this.setWindow(level, width));
    }
    this.root.querySelector(".reset").onclick = () => this.show(this.firstView());
    this.level.oninput = this.width.oninput = () => this.draw();
    const kept = this.root.dataset.view && recallView(this.root.dataset.view);
    this.hidden = new Set(kept?.hidden);
    const list = this.root.querySelector(".organs");
    if (list) fillLegend(list, this);
    if (!this.crosshair) this.panes[0].canvas.focus({ preventScroll: true });
    this.show(kept || this.firstView());
  }

  firstView() {
    const { focus_mm, structures } = this.scene;
    const [low, high] = focus_mm;
    const centre = low.map((mm, axis) => (mm + high[axis]) / 2);
    const extent = low.map((mm, axis) => Math.max(high[axis] - mm, 1));
    let point = [...centre];
    if (this.crosshair && structures.length) {
      point = [0, 1, 2].map((axis) => median(structures.map((one) => one.centre_mm[axis])));
    }
    const [level, width] = [this.level.defaultValue, this.width.defaultValue];
    return { centre, extent, point, zoom: 1, level, width };
  }

  show({ centre, extent, point, zoom, level, width }) {
    Object.assign(this, { centre, extent, point, zoom });
    this.setWindow(level, width);
    this.moved();
  }

  // So that another structure set of this CT, or the Back button, opens in the same place.
  keep() {
    if (!this.root.dataset.view) return;
    const { centre, extent, point, zoom } = this;
    const [level, width, hidden] = [this.level.value, this.width.value, [...this.hidden]];
    keepView(this.root.dataset.view, { centre, extent, point, zoom, level, width, hidden });
  }

  goTo(point) {
    this.point = [...point];
    if (this.zoom > 1) this.centre = [...point];
    this.moved();
  }

  setWindow(level, width) {
    this.level.value = Math.round(level);
    this.width.value = Math.max(Math.round(width), 1);
    this.draw();
  }

  shiftWindow(level, width) {
    this.setWindow(Number(this.level.value) + level, Number(this.width.value) + width);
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
      if (!this.root.isConnected) return;
      this.panes.forEach((pane) => pane.draw());
      if (!this.panes.every((pane) => pane.slice)) return;
      this.answerTimer ??= setTimeout(() => this.allowAnswers(), LOOK_MS);
      this.keep();
    });
  }

  allowAnswers() {
    this.root.querySelectorAll(".answers button").forEach((button) => (button.disabled = false));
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
