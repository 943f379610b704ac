// The state shared by the views, and the controls that change it.

const MAX_ZOOM = 8;
const RESLICE_STEP_PIXELS = 2; // between consecutive coronal or sagittal planes

const getElement = (id) => document.getElementById(id);
const queryAll = (selector) => [...document.querySelectorAll(selector)];

class Viewer {
  constructor(volume) {
    this.views = queryAll(".view").map((element, axis) => new View(element, axis, volume));
    Object.assign(this, { volume, windowIndex: 0, showsOverlay: true, zoom: 1, cursor: [0, 0, 0] });
    this.isVolume = volume.slices.length > 1;
    this.jumpTo(volume.initialTarget);
    this.hasCursor = this.showsCursor = this.views.length > 1;
  }

  get sliceIndex() {
    return this.volume.findSliceIndex(this.cursor[0]);
  }

  get enlargedView() {
    return this.views.find((view) => view.isEnlarged);
  }

  // The keys of the layers to draw, and "lobes" for the lobe borders.
  get visibleKeys() {
    return this.showsOverlay ? queryAll("[data-layer]:checked").map(({ dataset }) => dataset.layer) : [];
  }

  // Zoomed views recenter on the cursor, except for `sourceView`, in which the user is moving it.
  moveCursor(point, sourceView) {
    const cursor = this.volume.snapToVoxel(point);
    for (const view of this.views) {
      const hasMoved = view.planeAxes.some((axis) => cursor[axis] !== this.cursor[axis]);
      if (view !== sourceView && hasMoved) view.centerOn(cursor);
    }
    if (sourceView) Object.assign(this, { hasCursor: true, showsCursor: this.showsCursor || this.showsOverlay });
    this.update({ cursor });
  }

  // `index` is into `volume.slices` for axis 0, and in pixels for the other axes.
  selectPlane(axis, index) {
    const { slices } = this.volume;
    this.moveCursor(this.cursor.with(axis, axis === 0 ? slices[clamp(index, 0, slices.length - 1)].z : index));
  }

  stepPlane(axis, count) {
    this.selectPlane(axis, axis === 0 ? this.sliceIndex + count : this.cursor[axis] + RESLICE_STEP_PIXELS * count);
  }

  // `target` is the output of `Viewer.format_target` in viewer.py.
  jumpTo(target) {
    const [sliceIndex, ...inPlane] = target.split(" ").map(Number);
    this.selectPlane(0, sliceIndex);
    this.update({ zoom: 1 });
    if (inPlane.length) this.jumpToPoint([this.cursor[0], ...inPlane]);
    else this.enlargeView(this.views[0]); // the other planes do not show a change of slice
  }

  // Resets the zoom, and shows the cursor even if the overlay is off.
  jumpToPoint(point) {
    this.moveCursor(point);
    this.update({ zoom: 1, hasCursor: true, showsCursor: true });
  }

  enlargeView(enlargedView) {
    for (const view of this.views) view.element.classList.toggle("large", view === enlargedView);
    this.update();
  }

  pan(view, delta) {
    view.pan(delta, this.zoom);
    this.update();
  }

  // Zooms about the cursor or, in `sourceView`, about the pointer event `anchor`.
  scaleZoom(factor, sourceView, anchor) {
    const pointBefore = sourceView?.convertToPoint(anchor, this);
    if (this.zoom === 1) for (const view of this.views) view.centerOn(this.cursor);
    this.update({ zoom: clamp(this.zoom * factor, 1, MAX_ZOOM) });
    if (!sourceView) return;
    const pointAfter = sourceView.convertToPoint(anchor, this);
    const { scale } = sourceView.computeTransform(this.zoom);
    sourceView.pan(sourceView.planeAxes.map((axis) => scale * (pointAfter[axis] - pointBefore[axis])), this.zoom);
  }

  cycleWindow() {
    this.update({ windowIndex: (this.windowIndex + 1) % this.volume.windows.length });
  }

  setOverlay(showsOverlay) {
    this.update({ showsOverlay, showsCursor: showsOverlay && this.hasCursor });
  }

  // Applies `changes`, and schedules at most one redraw per animation frame.
  update(changes) {
    Object.assign(this, changes);
    getElement("viewer").ariaBusy = true;
    cancelAnimationFrame(this.frameRequest);
    this.frameRequest = requestAnimationFrame(() => this.draw());
  }

  // Returns the topmost layer and the lobe at the cursor.
  describeCursor() {
    const { volume, visibleKeys } = this;
    const label = volume.getLabel(this.cursor);
    const topLayer = volume.layers.findLast((layer) =>
      isInLayer(label, layer) && (!layer.isOptional || visibleKeys.includes(layer.key)));
    return [topLayer?.name, volume.lobeNames[volume.getLobe(label)]].filter(Boolean).join(" · ");
  }

  // The slider and its chart follow the enlarged view.
  drawSlider(sliceName) {
    const { axis } = this.enlargedView;
    const count = axis === 0 ? this.volume.slices.length : this.volume.size[axis];
    const index = axis === 0 ? this.sliceIndex : Math.floor(this.cursor[axis]);
    const ariaValueText = axis === 0 ? sliceName : `Plane ${index + 1} of ${count}`;
    Object.assign(getElement("slider"), { max: count - 1, value: index, ariaValueText });
    getElement("viewer").style.setProperty("--plane-count", count);
    getElement("viewer").style.setProperty("--plane-index", index);
    for (const element of queryAll("[data-profile-axis]")) element.hidden = Number(element.dataset.profileAxis) !== axis;
  }

  draw() {
    const sliceName = this.volume.slices[this.sliceIndex].name;
    getElement("slice-name").textContent = sliceName;
    getElement("cursor-label").textContent = this.hasCursor ? this.describeCursor() : "";
    getElement("zoom-reset").textContent = `${Math.round(100 * this.zoom)}%`;
    getElement("overlay").ariaPressed = this.showsOverlay;
    queryAll("[data-window]").forEach((button, index) => (button.ariaPressed = index === this.windowIndex));
    if (this.isVolume) this.drawSlider(sliceName);
    getElement("viewer").classList.toggle("zoomed", this.zoom > 1);
    for (const view of this.views) view.draw(this);
    getElement("viewer").ariaBusy = false;
  }
}

// Where the viewer is taller than the viewport, the images take priority over the controls.
function scrollToViewer(viewer) {
  const section = getElement("viewer");
  if (section.offsetHeight <= innerHeight) section.scrollIntoView({ block: "nearest" });
  else section.querySelector(".views").scrollIntoView({ block: "start" });
  for (const view of viewer.views) view.element.classList.remove("tapped");
  viewer.enlargedView.element.focus({ preventScroll: true });
}

function bindControls(viewer) {
  const addListeners = (selector, type, handler) => queryAll(selector).forEach((control) =>
    control.addEventListener(type, (event) => handler(control, event)));

  addListeners("#slider", "input", (slider) => viewer.selectPlane(viewer.enlargedView.axis, slider.valueAsNumber));
  addListeners("[data-step]", "click", ({ dataset }) => viewer.stepPlane(viewer.enlargedView.axis, Number(dataset.step)));
  addListeners("[data-window]", "click", ({ dataset }) => viewer.update({ windowIndex: Number(dataset.window) }));
  addListeners("[data-zoom]", "click", ({ dataset }) => viewer.scaleZoom(Number(dataset.zoom)));
  addListeners("#overlay", "click", () => viewer.setOverlay(!viewer.showsOverlay));
  addListeners("[data-layer]", "change", ({ checked }) => (checked ? viewer.setOverlay(true) : viewer.update()));
  addListeners(".view-name", "click", (button) => viewer.enlargeView(viewer.views.find((view) => view.element.contains(button))));
  addListeners("[data-target]", "click", ({ dataset }) => {
    viewer.jumpTo(dataset.target);
    scrollToViewer(viewer);
  });
  addListeners("[data-projection-axis]", "click", (image, event) => {
    const { axis, planeAxes, extent } = viewer.views[image.dataset.projectionAxis];
    const point = viewer.cursor
      .with(planeAxes[0], (extent[0] * event.offsetY) / image.clientHeight)
      .with(planeAxes[1], (extent[1] * event.offsetX) / image.clientWidth);
    viewer.jumpToPoint(viewer.volume.findLesionOnRay(axis, point));
    scrollToViewer(viewer);
  });
}

const viewer = new Viewer(await Volume.decode(JSON.parse(getElement("data").textContent), getElement("attachment").textContent));
const resizeObserver = new ResizeObserver(() => viewer.update());
document.body.classList.add("interactive");
bindControls(viewer);
bindKeyboardEvents(getElement("viewer"), viewer);
addEventListener("beforeprint", () => Object.assign(viewer, { isPrinting: true }).draw());
addEventListener("afterprint", () => viewer.update({ isPrinting: false }));
for (const view of viewer.views) {
  view.element.tabIndex = 0;
  resizeObserver.observe(view.element);
  bindPointerEvents(view, viewer);
  bindWheelEvents(view, viewer);
}
