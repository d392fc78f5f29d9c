// Injected into every page. It keeps the server's key in localStorage, which is scoped to one port, and adds it to the
// page's requests. A cookie would also be sent to every other port of the host.
(() => {
  "use strict";

  const STORAGE_NAME = "griplab-key";
  const HEADER_NAME = "X-Griplab-Key";
  const { key, peerKeys } = document.currentScript.dataset;

  const parseUrl = (url) => URL.parse(url, document.baseURI);
  const isSameOrigin = (url) => parseUrl(url)?.origin.replace(/^ws:/, "http:") === location.origin && !/^blob:/.test(url);

  function addKey(url, value) {
    const parsed = parseUrl(url);
    parsed.searchParams.set("key", value);
    return parsed.href;
  }

  const authorizeUrl = (url) => (isSameOrigin(url) ? addKey(url, key) : url);

  /** A navigation cannot carry a header, so the 401 page repeats it once with the stored key in its query. */
  function retryNavigation() {
    const storedKey = localStorage.getItem(STORAGE_NAME);
    if (!storedKey || new URLSearchParams(location.search).get("key") === storedKey) return;
    document.documentElement.hidden = true;
    location.replace(addKey(location.href, storedKey));
  }

  function removeKeyFromAddressBar() {
    const url = new URL(location.href);
    if (!url.searchParams.has("key")) return;
    url.searchParams.delete("key");
    history.replaceState(history.state, "", url);
  }

  function authorizeRequests() {
    const nativeFetch = window.fetch;
    window.fetch = async (resource, options) => {
      const request = new Request(resource, options);
      if (isSameOrigin(request.url)) request.headers.set(HEADER_NAME, key);
      return nativeFetch(request);
    };
    const nativeOpen = XMLHttpRequest.prototype.open;
    XMLHttpRequest.prototype.open = function (method, url, ...rest) {
      nativeOpen.call(this, method, url, ...rest);
      if (isSameOrigin(url)) this.setRequestHeader(HEADER_NAME, key);
    };
    window.WebSocket = class extends WebSocket {
      constructor(url, protocols) {
        super(authorizeUrl(url), protocols);
      }
    };
  }

  function authorizeImages() {
    const prototype = HTMLImageElement.prototype;
    const nativeSource = Object.getOwnPropertyDescriptor(prototype, "src");
    Object.defineProperty(prototype, "src", {
      ...nativeSource,
      set(url) {
        nativeSource.set.call(this, url && authorizeUrl(url));
      },
    });
    prototype.setAttribute = function (name, value) {
      Element.prototype.setAttribute.call(this, name, name === "src" && value ? authorizeUrl(value) : value);
    };
  }

  /** A link to the other UI carries that server's key only during the click, so that a copied link has none. */
  function authorizeLink(event) {
    const link = event.target.closest?.("a[href]");
    const linkKey = link && JSON.parse(peerKeys)[link.origin];
    if (!linkKey) return;
    const href = link.getAttribute("href");
    link.href = addKey(href, linkKey);
    setTimeout(() => link.setAttribute("href", href));
  }

  if (!key) return retryNavigation();
  removeKeyFromAddressBar();
  authorizeRequests();
  authorizeImages();
  for (const type of ["click", "auxclick"]) addEventListener(type, authorizeLink, { capture: true });
  localStorage.setItem(STORAGE_NAME, key); // Last, because it throws where storage is blocked.
})();
