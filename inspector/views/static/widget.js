// The entry point in a notebook.

export default {
  render({ model, el }) {
    const dashboard = new Dashboard(model);
    const still = model.get("_replaces");
    if (still) {
      const copy = `.ci-${still}`;
      el.append(h("style", {}, `${copy}, .jp-OutputArea-child:has(${copy}) { display: none !important }`));
    }
    el.append(dashboard.element);
    return () => dashboard.close();
  },
};
