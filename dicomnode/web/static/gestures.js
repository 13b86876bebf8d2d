// What the mouse, the keyboard and fingers do in a pane.
const CLICK_PX = 4;
const TAP_PX = 10;
const SWIPE_PX_PER_SLICE = 12;
// A wheel's notch moves one slice; a touchpad sends many smaller steps.
const WHEEL_STEP = 40;
const KEY_STEPS = { ArrowUp: 1, ArrowDown: -1, PageUp: 5, PageDown: -5 };

export class Gestures {
  // Where each button or finger that is down was last seen.
  pointers = new Map();
  wheel = 0;

  constructor(pane) {
    const { canvas, viewer } = pane;
    Object.assign(this, { pane, viewer });
    canvas.addEventListener("wheel", (event) => this.onWheel(event), { passive: false });
    // Or else the browser takes a quick swipe for a fling, and spends the next tap on stopping it.
    canvas.addEventListener("touchmove", (event) => event.preventDefault(), { passive: false });
    canvas.onkeydown = (event) => this.onKey(event);
    canvas.oncontextmenu = (event) => event.preventDefault();
    canvas.onpointerdown = (event) => this.onPress(event);
    canvas.onpointermove = (event) => this.onMove(event);
    canvas.onpointerup = (event) => this.onRelease(event);
    canvas.onpointercancel = (event) => this.pointers.delete(event.pointerId);
  }

  onWheel(event) {
    event.preventDefault();
    if (event.ctrlKey) return this.viewer.magnify(event.deltaY < 0 ? 1.1 : 1 / 1.1);
    this.wheel += event.deltaMode ? event.deltaY * WHEEL_STEP : event.deltaY;
    if (Math.abs(this.wheel) < WHEEL_STEP) return;
    this.pane.step(-Math.sign(this.wheel));
    this.wheel = 0;
  }

  onKey(event) {
    if (!(event.key in KEY_STEPS)) return;
    event.preventDefault();
    this.pane.step(KEY_STEPS[event.key]);
  }

  onPress(event) {
    this.pane.canvas.setPointerCapture(event.pointerId);
    this.pointers.set(event.pointerId, placeOf(event));
    // The finger that is lifted last after a pinch neither taps nor swipes.
    this.pinching = this.pointers.size > 1;
    this.travelledPx = this.swipedPx = 0;
  }

  onMove(event) {
    const [from, to] = [this.pointers.get(event.pointerId), placeOf(event)];
    if (!from) return this.pane.probe(to);
    const before = [...this.pointers.values()];
    this.pointers.set(event.pointerId, to);
    this.travelledPx += distance(from, to);
    if (this.pointers.size > 1) this.pinch(before, [...this.pointers.values()]);
    else if (event.pointerType === "touch") this.swipe(from.y - to.y);
    else if (event.buttons & 2) this.viewer.shiftWindow(2 * (from.y - to.y), 4 * (to.x - from.x));
    else this.pane.drag(from, to);
  }

  onRelease(event) {
    const stillPx = event.pointerType === "touch" ? TAP_PX : CLICK_PX;
    const wasDown = this.pointers.delete(event.pointerId);
    if (wasDown && event.button === 0 && !this.pinching && this.travelledPx < stillPx) {
      this.pane.probe(placeOf(event));
      this.pane.pointAt(placeOf(event));
    }
  }

  swipe(upPx) {
    if (this.pinching) return;
    this.swipedPx += upPx;
    const slices = Math.trunc(this.swipedPx / SWIPE_PX_PER_SLICE);
    this.swipedPx -= slices * SWIPE_PX_PER_SLICE;
    if (slices) this.pane.step(slices);
  }

  pinch([a, b], [c, d]) {
    const factor = Math.max(distance(c, d), 1) / Math.max(distance(a, b), 1);
    this.pane.drag(middle(a, b), middle(c, d), factor);
  }
}

const placeOf = (event) => ({ x: event.offsetX, y: event.offsetY });
const distance = (a, b) => Math.hypot(a.x - b.x, a.y - b.y);
const middle = (a, b) => ({ x: (a.x + b.x) / 2, y: (a.y + b.y) / 2 });
