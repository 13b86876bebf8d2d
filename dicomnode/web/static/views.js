// Where the viewer stood in each series, kept for this tab until its session ends.
export function recallView(name) {
  return JSON.parse(sessionStorage.getItem(name));
}

export function keepView(name, view) {
  sessionStorage.setItem(name, JSON.stringify(view));
}

export function forgetViews() {
  sessionStorage.clear();
}
