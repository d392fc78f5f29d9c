"use strict";
// DOM and SVG helpers. Strings are always inserted as text nodes, never parsed as markup.

function createHtml(tag, text = "", ...children) {
  const element = document.createElement(tag);
  element.append(text, ...children);
  return element;
}

function createSvg(tag, attributes = {}, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

const getColor = (name) => `var(--${name})`;
const formatPoints = (points) => points.map((point) => point.join(",")).join(" ");
const formatTransform = ([x, y, angle]) => `translate(${x} ${y}) rotate(${angle})`;

function createLegendEntry(text, colorName) {
  const entry = createHtml("span", text);
  entry.style.setProperty("--color", getColor(colorName));
  return entry;
}
