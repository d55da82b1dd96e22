// Keeps the table rows and the charts that have every typed word, in their own text or in their section's title.
{
  const bar = document.getElementById("filter");
  const [box, tally] = bar.children;
  const sections = [...document.querySelectorAll("main > *")].map((element) => {
    const title = element.querySelector("h2").textContent;
    const rows = [...element.querySelectorAll("tbody tr, figure")].map((row) => {
      const parts = row.cells ? [...row.cells].map((cell) => cell.textContent) : [row.dataset.words];
      return { row, text: [title, ...parts].join(" ") };
    });
    return { element, rows };
  });
  const total = sections.reduce((sum, { rows }) => sum + rows.length, 0);
  let wereOpen = null;

  // A word matches from the start of a word, so 4K is not found in 64K. In quotes, fused is not found in fused-fp8.
  const patternOf = ([, quoted, word]) => {
    const literal = (quoted ?? word).replace(/[\\^$.*+?()[\]{}|/]/g, "\\$&");
    if (quoted !== undefined) return new RegExp(`(?<![\\w.-])${literal}(?![\\w-]|\\.\\d)`, "i");
    return new RegExp(/^\w/.test(word) ? `(?<![a-z\\d])${literal}` : literal, "i");
  };

  const apply = () => {
    const patterns = [...box.value.matchAll(/"([^"]+)"|([^\s"]+)/g)].map(patternOf);
    const active = patterns.length > 0;
    if (active) wereOpen ??= new Set(document.querySelectorAll("details[open]"));
    let shown = 0;
    for (const { element, rows } of sections) {
      for (const { row, text } of rows) row.hidden = !patterns.every((pattern) => pattern.test(text));
      const kept = rows.filter(({ row }) => !row.hidden).length;
      element.hidden = active && !kept;
      if (wereOpen && element.matches("details")) element.open = active || wereOpen.has(element);
      shown += kept;
    }
    if (!active) wereOpen = null;
    tally.textContent = active ? `${shown.toLocaleString("en")} of ${total.toLocaleString("en")} shown` : "";
  };

  bar.hidden = !total;
  box.addEventListener("input", apply);
  addEventListener("pageshow", apply); // a browser fills the box again after Back
}
