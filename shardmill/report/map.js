// Draws the map of the features in a `map_section`. A click calls `onPick` with its point's number.
function drawMap(section, points, firstView, onPick) {
  const [canvas, tip, legend] = ["canvas", ".tip", ".legend"].map((name) => section.querySelector(name));
  const PALETTE = [
    "#2a6ad0", "#e8821e", "#1a9c6b", "#d6403a", "#9558cf", "#9a6b43",
    "#e266b0", "#a3a81f", "#19aec4", "#6b7686", "#f0bf2c", "#7fb0f5",
  ];
  const LEGEND_ENTRIES = 24;
  const MARGIN = 24;
  const everyPoint = [...points.x.keys()];
  const pictures = new Map(Object.entries(points.pictures).map(([point, src]) => [+point, element("img", { src, alt: "" })]));
  let view, chosen, colours;

  const place = (point) => [
    MARGIN + (points.x[point] / 1000) * (canvas.clientWidth - 2 * MARGIN),
    MARGIN + (points.y[point] / 1000) * (canvas.clientHeight - 2 * MARGIN),
  ];

  function colour(value, rank) {
    if (view !== "status") return PALETTE[rank] ?? `hsl(${(rank * 137.5) % 360} 55% 55%)`;
    const probe = legend.appendChild(element("i", { className: value }));
    const found = getComputedStyle(probe).getPropertyValue("--status");
    probe.remove();
    return found;
  }

  function setView(name) {
    view = name;
    chosen = null;
    const sizes = new Map();
    for (const value of view === "pictures" ? [] : points[view]) sizes.set(value, (sizes.get(value) ?? 0) + 1);
    const values = [...sizes.keys()].sort((a, b) => sizes.get(b) - sizes.get(a));
    colours = new Map(values.map((value, rank) => [value, colour(value, rank)]));
    legend.replaceChildren(...values.slice(0, LEGEND_ENTRIES).map((value) => {
      const swatch = element("i");
      swatch.style.background = colours.get(value);
      return element("button", { value, onclick: () => single(value) }, swatch, value);
    }));
    if (values.length > LEGEND_ENTRIES) legend.append(`and ${values.length - LEGEND_ENTRIES} more`);
    for (const button of section.querySelectorAll("[data-view]")) {
      button.setAttribute("aria-pressed", button.dataset.view === view);
    }
    draw();
  }

  function single(value) {
    chosen = chosen === value ? null : value;
    for (const button of legend.children) button.setAttribute("aria-pressed", button.value === chosen);
    draw();
  }

  function draw() {
    canvas.width = canvas.clientWidth * devicePixelRatio;
    canvas.height = canvas.clientHeight * devicePixelRatio;
    const pen = canvas.getContext("2d");
    pen.scale(devicePixelRatio, devicePixelRatio);
    if (view === "pictures") {
      const side = Math.min(2 * MARGIN, Math.sqrt(canvas.clientWidth * canvas.clientHeight) / 19);
      for (const [point, picture] of pictures) {
        const [x, y] = place(point);
        const { naturalWidth: width, naturalHeight: height } = picture;
        const crop = Math.min(width, height);
        if (crop) pen.drawImage(picture, (width - crop) / 2, (height - crop) / 2, crop, crop, x - side / 2, y - side / 2, side, side);
      }
      return;
    }
    const radius = Math.max(2, Math.min(6, canvas.clientWidth / 7 / Math.sqrt(everyPoint.length)));
    for (const point of everyPoint) {
      const value = points[view][point];
      pen.globalAlpha = chosen === null || chosen === value ? 0.85 : 0.07;
      pen.fillStyle = pen.strokeStyle = colours.get(value);
      pen.beginPath();
      pen.arc(...place(point), radius, 0, 2 * Math.PI);
      if (points.status[point] === "kept") pen.fill();
      else pen.stroke();
    }
  }

  function describe({ offsetX, offsetY }) {
    let [nearest, least] = [null, MARGIN];
    for (const point of view === "pictures" ? pictures.keys() : everyPoint) {
      const [x, y] = place(point);
      const distance = Math.hypot(x - offsetX, y - offsetY);
      if (distance < least) [nearest, least] = [point, distance];
    }
    tip.hidden = nearest === null;
    if (tip.hidden) return null;
    const facts = ["class", "split", "status"].map((name) => points[name][nearest]).join(" · ");
    tip.replaceChildren(pictures.get(nearest) ?? "", `${points.name[nearest]}\n${facts}`);
    const beside = (at, size, room) => `${at > room / 2 ? at - size - 12 : at + 12}px`;
    tip.style.left = "0";
    tip.style.left = beside(offsetX, tip.offsetWidth, canvas.clientWidth);
    tip.style.top = beside(offsetY, tip.offsetHeight, canvas.clientHeight);
    return nearest;
  }

  for (const button of section.querySelectorAll("[data-view]")) button.onclick = () => setView(button.dataset.view);
  canvas.onpointermove = describe;
  canvas.onclick = (event) => {
    const point = describe(event);
    if (point !== null) onPick?.(point);
  };
  canvas.onmouseleave = () => (tip.hidden = true);
  setView(firstView);
  new ResizeObserver(draw).observe(canvas);
  Promise.allSettled([...pictures.values()].map((picture) => picture.decode())).then(draw);
  // The point of the map, from 0 to 1, that lies at a place on the canvas.
  return (x, y) => [(x - MARGIN) / (canvas.clientWidth - 2 * MARGIN), (y - MARGIN) / (canvas.clientHeight - 2 * MARGIN)];
}
