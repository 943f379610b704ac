// Maps pointer, wheel and keyboard events to the viewer's actions.

const MAX_TAP_PIXELS = 6;
const SWIPE_PIXELS_PER_STEP = 12;
const WHEEL_PIXELS_PER_STEP = 24; // less than one mouse notch; touchpad events accumulate to it
const WHEEL_PIXELS_PER_LINE = 40;
const SCROLL_TIMEOUT_MS = 300;
const STEPS_BY_KEY = {
  ArrowUp: -1, ArrowLeft: -1, ArrowDown: 1, ArrowRight: 1,
  PageUp: -10, PageDown: 10, Home: -Infinity, End: Infinity,
};

const getDistance = (a, b) => Math.hypot(a.clientX - b.clientX, a.clientY - b.clientY);

// A click or tap moves the cursor, and a pinch zooms. A drag pans a zoomed view; otherwise a mouse
// drag moves the cursor and a touch drag steps through the planes.
function bindPointerEvents(view, viewer) {
  const { canvas, element } = view;
  const activePointers = new Map();
  let [dragDistance, swipeRemainder] = [0, 0];

  function handleDrag(event, [dy, dx]) {
    if (viewer.zoom > 1) return viewer.pan(view, [dy, dx]);
    if (event.pointerType === "mouse") return viewer.moveCursor(view.convertToPoint(event, viewer), view);
    swipeRemainder += Math.abs(dx) > Math.abs(dy) ? dx : dy;
    const stepCount = Math.trunc(swipeRemainder / SWIPE_PIXELS_PER_STEP);
    swipeRemainder -= stepCount * SWIPE_PIXELS_PER_STEP;
    viewer.stepPlane(view.axis, stepCount);
  }

  canvas.addEventListener("pointerdown", (event) => {
    if (event.button) return;
    canvas.setPointerCapture(event.pointerId);
    [dragDistance, swipeRemainder] = [activePointers.size ? Infinity : 0, 0];
    activePointers.set(event.pointerId, event);
  });
  canvas.addEventListener("pointermove", (event) => {
    const previous = activePointers.get(event.pointerId);
    if (!previous) return;
    activePointers.set(event.pointerId, event);
    const other = [...activePointers.values()].find((pointer) => pointer !== event);
    dragDistance += getDistance(event, previous);
    if (other) viewer.scaleZoom(getDistance(event, other) / (getDistance(previous, other) || 1), view, other);
    else if (dragDistance > MAX_TAP_PIXELS) handleDrag(event, [event.clientY - previous.clientY, event.clientX - previous.clientX]);
  });
  canvas.addEventListener("pointerup", (event) => {
    if (activePointers.delete(event.pointerId) && dragDistance <= MAX_TAP_PIXELS) {
      element.focus({ preventScroll: true });
      element.classList.add("tapped");
      viewer.moveCursor(view.convertToPoint(event, viewer), view);
    }
  });
  canvas.addEventListener("pointercancel", (event) => activePointers.delete(event.pointerId));
  element.addEventListener("blur", () => element.classList.remove("tapped"));
}

function bindWheelEvents(view, viewer) {
  let [accumulatedPixels, lastScrollTime] = [0, -Infinity];
  addEventListener("scroll", (event) => (lastScrollTime = event.timeStamp));
  view.element.addEventListener("wheel", (event) => {
    const pixels = event.deltaMode ? WHEEL_PIXELS_PER_LINE * event.deltaY : event.deltaY;
    if (event.ctrlKey || event.metaKey) {
      event.preventDefault();
      return viewer.scaleZoom(Math.exp(-clamp(pixels, -30, 30) / 100), view, event);
    }
    // A page scroll in progress continues when the viewer passes under the pointer.
    if (!viewer.isVolume || event.timeStamp - lastScrollTime < SCROLL_TIMEOUT_MS) return;
    event.preventDefault();
    accumulatedPixels += pixels;
    if (Math.abs(accumulatedPixels) < WHEEL_PIXELS_PER_STEP) return;
    viewer.stepPlane(view.axis, Math.sign(accumulatedPixels));
    accumulatedPixels = 0;
  }, { passive: false });
}

// Shortcuts apply only while the focus is inside `element`.
function bindKeyboardEvents(element, viewer) {
  element.addEventListener("keydown", (event) => {
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    const key = event.key.toLowerCase();
    const control = [...element.querySelectorAll("[data-keys]")].find(({ dataset }) => dataset.keys.split(" ").includes(key));
    if (event.key in STEPS_BY_KEY && viewer.isVolume) {
      const view = viewer.views.find((candidate) => candidate.element === event.target) ?? viewer.enlargedView;
      viewer.stepPlane(view.axis, STEPS_BY_KEY[event.key]);
    } else if (key === "w") viewer.cycleWindow();
    else if (control) control.click();
    else return;
    event.preventDefault();
  });
}
