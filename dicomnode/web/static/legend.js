// The viewer's list of structures, in groups. Each tick box stands for the structures below it.
export function fillLegend(list, viewer) {
  const { structures } = viewer.scene;
  const boxes = new Map();

  function showTicks() {
    for (const [box, members] of boxes) {
      const shown = members.filter((structure) => !viewer.hidden.has(structure.key));
      box.checked = shown.length === members.length;
      box.indeterminate = shown.length > 0 && !box.checked;
    }
  }

  function tickBox(name, members) {
    const box = element("input", { type: "checkbox", ariaLabel: name });
    box.onchange = () => {
      for (const structure of members) viewer.hidden[box.checked ? "delete" : "add"](structure.key);
      showTicks();
      viewer.draw();
    };
    boxes.set(box, members);
    return box;
  }

  function heading(name, members) {
    return element("label", {}, tickBox(name, members), name);
  }

  function entry(structure) {
    const box = tickBox(structure.name, [structure]);
    box.style.accentColor = structure.colour;
    const button = element("button", {}, structure.name);
    button.onclick = () => viewer.goTo(structure.centre_mm);
    return element("li", {}, box, button);
  }

  if (!structures.length) return;
  const groups = element("div", { className: "groups" });
  for (const name of new Set(structures.map((structure) => structure.group))) {
    const members = structures.filter((structure) => structure.group === name);
    const entries = element("ul", {}, ...members.map(entry));
    groups.append(element("section", {}, heading(name, members), entries));
  }
  list.append(heading("All structures", structures), groups);
  showTicks();
}

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}
