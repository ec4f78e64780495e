// anywidget and the HTML file each take one script, so the modules travel in it as text.

/** Gives each module a URL of its own, points the imports at those, and imports `entry`. */
export function load(sources, entry) {
  const urls = {};
  function url(name) {
    if (!urls[name]) {
      const text = sources[name].replace(/from "\.\/(\w+\.js)"/g, (_, other) => `from "${url(other)}"`);
      urls[name] = URL.createObjectURL(new Blob([text], { type: "text/javascript" }));
    }
    return urls[name];
  }
  return import(url(entry));
}
