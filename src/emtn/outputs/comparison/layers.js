// Each checkbox shows or hides one overlay layer on all matched slices.

for (const checkbox of document.querySelectorAll("input[data-layer]")) {
  checkbox.addEventListener("change", () => {
    for (const path of document.querySelectorAll("path[data-layer]")) {
      if (path.dataset.layer === checkbox.dataset.layer) path.toggleAttribute("hidden", !checkbox.checked);
    }
  });
}
document.body.classList.add("interactive");
