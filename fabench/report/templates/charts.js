// Shows the point nearest to the pointer at once. A click or an arrow key holds it, so that its text can be copied.
for (const chart of document.querySelectorAll(".chart")) {
  const figure = chart.parentNode;
  const tip = figure.appendChild(Object.assign(document.createElement("div"), { className: "tip", hidden: true }));
  tip.setAttribute("role", "status");
  const points = [...chart.querySelectorAll("circle")].map((dot) => {
    const text = dot.textContent;
    dot.replaceChildren(); // or the browser would show its own tip too
    return { dot, text, x: dot.cx.baseVal.value, y: dot.cy.baseVal.value };
  });
  points.sort((a, b) => a.x - b.x);
  let near = null;

  const show = (point, held) => {
    near?.dot.classList.remove("near");
    near = point;
    tip.hidden = !point;
    tip.classList.toggle("held", Boolean(point && held));
    if (!point) return;
    point.dot.classList.add("near");
    tip.textContent = point.text;
    const frame = figure.getBoundingClientRect();
    const dot = point.dot.getBoundingClientRect();
    const left = Math.min(dot.left - frame.left - tip.offsetWidth / 2, frame.width - tip.offsetWidth);
    tip.style.left = `${Math.max(0, left)}px`;
  };
  const nearest = (event) => {
    const { x, y } = new DOMPoint(event.clientX, event.clientY).matrixTransform(chart.getScreenCTM().inverse());
    const distance = (point) => Math.hypot(point.x - x, (point.y - y) / 4);
    return points.reduce((best, point) => (distance(point) < distance(best) ? point : best));
  };
  const isHeld = () => tip.classList.contains("held");

  chart.addEventListener("pointermove", (event) => isHeld() || show(nearest(event), false));
  chart.addEventListener("pointerleave", () => isHeld() || show(null));
  chart.addEventListener("click", (event) => show(nearest(event), !(isHeld() && nearest(event) === near)));
  addEventListener("pointerdown", (event) => figure.contains(event.target) || show(null));
  chart.addEventListener("keydown", (event) => {
    const move = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (move) show(points.at(near ? (points.indexOf(near) + move) % points.length : Math.min(move, 0)), true);
    if (event.key === "Escape" || event.key === "Tab") show(null);
  });
}
