// The episode list and the playback controls.

const getElement = (id) => document.getElementById(id);
const data = JSON.parse(getElement("data").textContent);
const player = { episode: null, position: 0, charts: [], animation: null };
const modelView = new ModelView(getElement("model"), data.models);
const hasModel = (scene) => scene?.model !== undefined;
const formatCount = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const createDefinition = ([name, value]) => [createHtml("dt", name), createHtml("dd", value)];

function renderStep(position) {
  const { episode } = player;
  player.position = Math.max(0, Math.min(position, episode.steps));
  const step = Math.round(player.position), time = episode.times_s[step];
  getElement("scrub").value = step;
  getElement("position").textContent = `Step ${step} of ${episode.steps}` + (time ? `, ${time} s of robot time` : "");
  if (hasModel(episode.scene)) modelView.drawScene(episode.scene, player.position);
  else if (episode.scene) drawScene(getElement("scene"), episode.scene, player.position);
  if (episode.frames.length) getElement("frame").src = `data:image/jpeg;base64,${episode.frames[step]}`;
  for (const chart of player.charts) chart.moveCursor(player.position);
}

function seek(step) {
  cancelAnimationFrame(player.animation);
  player.animation = null;
  getElement("play").textContent = "Play";
  renderStep(step);
}

function togglePlayback() {
  if (player.animation !== null) return seek(Math.round(player.position));
  if (player.position >= player.episode.steps) renderStep(0);
  let previousTimeMs = null;
  function advance(timeMs) {
    renderStep(player.position + ((timeMs - (previousTimeMs ?? timeMs)) / 1000) * getElement("speed").value);
    previousTimeMs = timeMs;
    if (player.position >= player.episode.steps) seek(player.episode.steps);
    else player.animation = requestAnimationFrame(advance);
  }
  getElement("play").textContent = "Pause";
  player.animation = requestAnimationFrame(advance);
}

function selectEpisode(episode) {
  const { scene } = episode;
  player.episode = episode;
  const width = Math.max(300, Math.min(getElement("charts").clientWidth, 520));  // Keeps labels legible on phones.
  player.charts = episode.charts.map((chart) => drawChart(chart, episode.steps, width, seek));
  getElement("charts").replaceChildren(...player.charts.map((chart) => chart.figure));
  getElement("heading").textContent = `Episode ${episode.number}: ${episode.outcome}, return ${episode.return}`;
  getElement("excluded").hidden = episode.excluded === null;
  getElement("excluded").textContent = "Excluded from training" + (episode.excluded ? `: ${episode.excluded}` : "");
  getElement("scrub").max = episode.steps;
  getElement("scene").toggleAttribute("hidden", !scene || hasModel(scene));
  getElement("model").hidden = !hasModel(scene);
  getElement("frame").hidden = !episode.frames.length;
  const legend = [
    scene && createLegendEntry(scene.kind, "object"),
    scene?.goal && createLegendEntry("goal", "goal"),
    scene?.predicted && createLegendEntry("world model samples for this step", "predicted"),
    scene?.replayed && createLegendEntry("open-loop replay of the actions", "replayed"),
  ];
  getElement("legend").replaceChildren(...legend.filter(Boolean));
  const facts = Object.entries(episode.facts).filter(([, value]) => value);
  getElement("facts").replaceChildren(...facts.flatMap(createDefinition));
  const hadFocus = getElement("episodes").contains(document.activeElement);
  for (const [other, button] of buttons) {
    button.setAttribute("aria-current", other === episode);
    button.tabIndex = other === episode ? 0 : -1;  // The list is a single tab stop.
  }
  if (hadFocus) buttons.get(episode).focus({ preventScroll: true });
  seek(0);
}

function getTags(episode) {
  return [...episode.tags, ...(episode.excluded === null ? [] : ["excluded"])];
}

function createEpisodeButton(episode) {
  const details = [formatCount(episode.steps, "step"), ...getTags(episode)].join(", ");
  const labels = [createHtml("b", episode.outcome), createHtml("small", details)];
  const button = createHtml("button", `${episode.number} `, ...labels);
  button.classList.toggle("excluded", episode.excluded !== null);
  button.classList.toggle("success", episode.outcome === "success");
  button.onclick = () => selectEpisode(episode);
  return button;
}

const getVisibleEpisodes = () => data.episodes.filter((episode) => !buttons.get(episode).hidden);
const getCategories = (episode) => [episode.outcome, ...getTags(episode)];

function scrollToSelection() {
  const list = getElement("episodes"), { offsetTop, offsetHeight } = buttons.get(player.episode);
  list.scrollTop = Math.min(offsetTop, Math.max(list.scrollTop, offsetTop + offsetHeight - list.clientHeight));
}

function selectAdjacentEpisode(offset) {
  const adjacent = getVisibleEpisodes()[getVisibleEpisodes().indexOf(player.episode) + offset];
  if (adjacent) selectEpisode(adjacent);
  scrollToSelection();
}

function filterEpisodes(category) {
  for (const [episode, button] of buttons) {
    button.hidden = category !== "" && !getCategories(episode).includes(category);
  }
  if (buttons.get(player.episode).hidden) selectEpisode(getVisibleEpisodes()[0]);
  scrollToSelection();
}

function renderSummary({ title, metrics }) {
  const entries = Object.entries(metrics).map((entry) => createHtml("div", "", ...createDefinition(entry)));
  getElement("summaries").append(createHtml("section", "", createHtml("h2", title), createHtml("dl", "", ...entries)));
}

const buttons = new Map(data.episodes.map((episode) => [episode, createEpisodeButton(episode)]));
const scenes = data.episodes.map((episode) => episode.scene).filter((scene) => scene && !hasModel(scene));
const subsetPrefix = data.episodes.length === data.total ? "" : `${data.episodes.length} of `;
document.title = `${data.name}: griplab replay`;
getElement("name").textContent = data.name;
getElement("about").textContent = `${data.task}, ${subsetPrefix}${formatCount(data.total, "episode")}`;
getElement("synthetic").hidden = !data.synthetic;
getElement("notes").append(...data.notes.map((note) => createHtml("li", note)));
getElement("episodes").append(...buttons.values());
const categories = [...new Set(data.episodes.flatMap(getCategories))];
getElement("filter").append(...categories.map((category) => new Option(category)));
getElement("filter").onchange = ({ target }) => filterEpisodes(target.value);
getElement("scene").setAttribute("viewBox", scenes.length ? computeViewBox(scenes) : "0 0 1 1");
if (data.models.length) getElement("speed").add(new Option("Real time", 1 / data.models[0].period_s, true, true));
data.summaries.forEach(renderSummary);
getElement("play").onclick = togglePlayback;
getElement("scrub").oninput = ({ target }) => seek(Number(target.value));
document.onkeydown = (event) => {
  const action = {
    " ": togglePlayback,
    ArrowLeft: () => seek(Math.round(player.position) - 1),
    ArrowRight: () => seek(Math.round(player.position) + 1),
    ArrowUp: () => selectAdjacentEpisode(-1),
    ArrowDown: () => selectAdjacentEpisode(1),
  }[event.key];
  if (!action || event.target.tagName === "SELECT" || event.altKey || event.ctrlKey || event.metaKey) return;
  event.preventDefault();
  action();
};
selectEpisode(data.episodes.find((episode) => episode.scene?.replayed) ?? data.episodes[0]);
scrollToSelection();
