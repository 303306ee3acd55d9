// Asks the user before an action, and says what came of it.

/** Shows a line at the foot of the page, until the user closes it or opens another sweep. */
function announce(...content) {
  const close = element("button", { class: "quiet", "aria-label": "Dismiss", onclick: () => announce() }, "✕");
  $("announcement").replaceChildren(...(content.length ? [element("span", {}, content), close] : []));
}

/** Shows a form until it is cancelled, or `confirm` succeeds. What `confirm` throws is shown in the form. */
function ask(title, content, verb, confirm) {
  const dialog = $("dialog");
  const problem = element("p", { class: "problem", role: "alert" });
  const isShown = () => dialog.open && form.isConnected;
  const submit = async (event) => {
    event.preventDefault();
    if (form.ariaBusy) return;
    form.ariaBusy = "true";
    problem.textContent = "";
    try {
      await confirm(new FormData(form));
      if (isShown()) dialog.close();
    } catch (error) {
      if (isShown()) problem.textContent = error.message;
      else announce(`${title}: ${error.message}`);
    }
    form.ariaBusy = null;
    refresh();
  };
  const cancel = element("button", { type: "button", onclick: () => dialog.close() }, "Cancel");
  const actions = element("div", { class: "actions" }, cancel, element("button", { class: "primary" }, verb));
  const form = element(
    "form",
    { onsubmit: submit },
    element("h1", { id: "question" }, title),
    content,
    problem,
    actions,
  );
  dialog.replaceChildren(form);
  dialog.showModal();
}

// The first click of a double click may open or close the dialog. The second must not press what has come under it.
function ignoreSecondClick(event) {
  if (event.detail < 2 || !event.target.closest(".actions")) return;
  event.preventDefault();
  event.stopPropagation();
}

document.addEventListener("click", ignoreSecondClick, { capture: true });

// Likewise for Enter, which repeats while it is held.
document.addEventListener("keydown", (event) => {
  if (event.key === "Enter" && event.repeat) event.preventDefault();
});
