// The entry point in a notebook.

import { Dashboard } from "./dashboard.js";
import { h } from "./dom.js";
import { keepCopy, recoverFromSlowStart } from "./host.js";

export function render({ model, el }) {
  const dashboard = new Dashboard(model);
  const copy = `.ci-${model.get("_replaces")}`;
  const hiding = h("style", {}, `${copy}, .jp-OutputArea-child:has(${copy}) { display: none !important }`);
  el.append(hiding, dashboard.element);
  const stopKeeping = keepCopy(model);
  recoverFromSlowStart(model).then((hasRecovered) => hasRecovered && dashboard.client.askAgain());
  return () => {
    stopKeeping();
    dashboard.close();
  };
}
