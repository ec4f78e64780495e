// The entry point in a notebook.

import { Dashboard } from "./dashboard.js";
import { h } from "./dom.js";

export default {
  render({ model, el }) {
    const dashboard = new Dashboard(model);
    const snapshot = model.get("_replaces");
    if (snapshot) {
      const copy = `.ci-${snapshot}`;
      el.append(h("style", {}, `${copy}, .jp-OutputArea-child:has(${copy}) { display: none !important }`));
    }
    el.append(dashboard.element);
    return () => dashboard.close();
  },
};
