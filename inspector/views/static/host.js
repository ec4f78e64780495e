// What we need of Jupyter's front end beyond anywidget's interface. Each part does nothing without it.

/** The widget's real model. anywidget hands out a stand-in, whose `set` returns it. */
function realModel(model) {
  return model.isFile ? undefined : model.set({});
}

export function isConnected(model) {
  return realModel(model)?.comm_live !== false;
}

/** Calls back when the kernel dies or is shut down, of which widgets hear nothing. Gives what stops that. */
export function onKernelEnd(model, callback) {
  const kernel = model.widget_manager?.kernel;
  const listen = (_, status) => ["dead", "autorestarting"].includes(status) && callback();
  kernel?.statusChanged?.connect(listen);
  kernel?.disposed?.connect(callback);
  return () => {
    kernel?.statusChanged?.disconnect(listen);
    kernel?.disposed?.disconnect(callback);
  };
}

/**
 * anywidget drops every message to a model that took over 2 s to start, as on a busy machine.
 * This hands them to the class behind it instead, and says whether that was needed.
 */
export async function recoverFromSlowStart(model) {
  const real = realModel(model);
  try {
    await real?._handle_comm_msg?.({ content: { data: {} } });
    return false;
  } catch (error) {
    if (!String(error).includes("Failed to initialize")) return false;
    const plain = Object.getPrototypeOf(Object.getPrototypeOf(real));
    real.comm.on_msg(plain._handle_comm_msg.bind(real));
    model.send({ resend: true });
    return true;
  }
}

/** After a reload JupyterLab ignores updates of older outputs, so the widget writes its copy itself. */
export function keepCopy(model) {
  function write() {
    const data = model.get("_copy");
    if (!data?.["text/html"]) return;
    for (const { outputs } of model.widget_manager?.context?.model?.cells ?? []) {
      for (let index = 0; index < (outputs?.length ?? 0); index++) {
        const held = String(outputs.get(index).data["text/html"] ?? "");
        if (held.includes(model.get("_replaces")) && held !== data["text/html"]) {
          outputs.set(index, { output_type: "display_data", data, metadata: {} });
        }
      }
    }
  }
  model.on("change:_copy", write);
  write();
  return () => model.off("change:_copy", write);
}

/** Adds a cell below the one that shows this widget. Says whether the host let it. */
export function insertCell(model, source) {
  const notebook = model.widget_manager?.context?.model;
  const shows = ({ outputs }) =>
    Array.from({ length: outputs?.length ?? 0 }, (_, index) => outputs.get(index).data["text/html"]).some((html) =>
      String(html).includes(model.get("_replaces")),
    );
  const index = [...(notebook?.cells ?? [])].findIndex(shows);
  // The cell has no output to distrust, and an untrusted one would leave the notebook unsigned.
  if (index >= 0) notebook.sharedModel.insertCell(index + 1, { cell_type: "code", source, metadata: { trusted: true } });
  return index >= 0;
}

/** Makes the cell below `element` the active one, since the notebook follows the focus. */
export function goToNextCell(element) {
  const cell = element.closest(".jp-Cell");
  const next = cell?.nextElementSibling;
  next?.focus({ preventScroll: true });
  next?.scrollIntoView({ block: "nearest" });
}

/** Plain keys are ours while the focus is in `root`. Shortcuts such as Ctrl+S stay JupyterLab's. */
export function claimKeys(root) {
  // JupyterLab reads the attribute as the event passes the document, just after the window.
  function decide(event) {
    const target = event.target;
    if (target instanceof Element && root.contains(target)) {
      target.toggleAttribute("data-lm-suppress-shortcuts", !isShortcut(event));
    }
  }
  window.addEventListener("keydown", decide, true);
  return () => window.removeEventListener("keydown", decide, true);
}

export function isShortcut({ ctrlKey, metaKey, altKey, shiftKey, key }) {
  return ctrlKey || metaKey || altKey || (shiftKey && key === "Enter");
}
