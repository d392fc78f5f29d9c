"use strict";

const RETRY_DELAY_MS = 500;
const REQUEST_TIMEOUT_MS = 4000;
const BACKEND_LABELS = { hardware: "on hardware", "simulated rig": "on a simulated rig", twin: "simulated, on the twin", gym: "simulated" };
const $ = (id) => document.getElementById(id);
let stopState = null; // "sending", "accepted" or "failed"
let latestSnapshot = null;
let isConnected = true;
let currentPictureUrl = null;

function createElement(tag, text, className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

function setText(id, text) {
  // Write only on a change: a screen reader would otherwise repeat the text at every poll.
  if ($(id).textContent !== text) $(id).textContent = text;
}

function showProgress(progress) {
  $("progress").hidden = !progress;
  if (!progress) return;
  $("what").textContent = progress.what;
  $("done").textContent = `${Math.round(progress.done).toLocaleString()} of ${progress.total.toLocaleString()}`;
  Object.assign($("bar"), { max: progress.total || 1, value: progress.done });
  $("note").textContent = progress.note;
}

function showSuccesses(successes) {
  $("success").hidden = !successes?.length;
  if (!successes) return;
  $("rate").textContent = `${successes.filter(Boolean).length} of the last ${successes.length}`;
  $("episodes").replaceChildren(...successes.map((solved) => createElement("li", solved ? "✓" : "✗", solved ? "solved" : "")));
}

function showTemperatures(temperatures) {
  $("servos").hidden = !temperatures.length;
  $("temperatures").replaceChildren(...temperatures.map(({ servo, celsius }) => {
    const item = createElement("li", celsius === null ? "unknown" : `${Math.round(celsius)} °C`);
    item.append(createElement("small", servo));
    return item;
  }));
}

function showPicture(snapshot) {
  $("view").hidden = snapshot.picture === null;
  const pictureUrl = `picture?of=${encodeURIComponent(snapshot.run)}&move=${snapshot.picture}`;
  if (snapshot.picture === null || snapshot.result || document.hidden || pictureUrl === currentPictureUrl || !$("picture").complete) return;
  $("picture").src = currentPictureUrl = pictureUrl;
  $("caption").textContent = snapshot.goal.length ? `The goal, in green: ${snapshot.goal.join(", ")}` : "";
}

function showMessages(messages) {
  $("warnings").hidden = !messages.length;
  const key = JSON.stringify(messages);
  if ($("messages").dataset.key === key) return; // Replacing the items would clear a text selection.
  $("messages").dataset.key = key;
  $("messages").replaceChildren(...messages.map(({ time, text }) => {
    const item = createElement("li", text);
    item.prepend(createElement("small", time));
    return item;
  }));
}

function describeTorque(snapshot) {
  if (snapshot.release_errors.length) return " Torque may still be on.";
  const hasTorque = snapshot.backend === "hardware" || snapshot.backend === "simulated rig";
  return hasTorque && snapshot.connection === "closed" ? " This run turned torque off." : "";
}

function describeState(snapshot) {
  if (!isConnected) return "No connection to the run";
  if (!snapshot) return "Connecting";
  if (snapshot.result) return `${snapshot.result.status}.${describeTorque(snapshot)}`;
  if (snapshot.stopping || stopState === "accepted") return "Stopping";
  if (stopState === "sending") return "Sending Stop";
  const label = `${snapshot.task}, ${BACKEND_LABELS[snapshot.backend]}`;
  if (snapshot.connection === "opening") {
    return snapshot.rig_holder ? `Waiting for the rig: ${snapshot.rig_holder} holds it and may be moving it` : `${label}: opening`;
  }
  if (snapshot.connection === "closing") return `${label}: closing`;
  if (snapshot.connection !== "open") return `${label}: this run is not moving it now`;
  return snapshot.cooling ? `${label}: cooling, with torque off` : label;
}

function describeAlerts(snapshot) {
  const alerts = [...(snapshot?.release_errors ?? [])];
  if (snapshot?.result) return alerts;
  if (stopState === "failed") alerts.push("Stop was not confirmed. Press it again, or cut the rig's power.");
  if (!isConnected) {
    alerts.push("The run does not respond, so the rig's state is unknown and the values below are stale. If the rig moves, cut its power.");
  }
  return alerts;
}

function showState() {
  const snapshot = latestSnapshot;
  const alerts = describeAlerts(snapshot);
  setText("status", describeState(snapshot));
  setText("alert", alerts.join("\n"));
  $("alert").hidden = !alerts.length;
  $("stop").disabled = Boolean(snapshot?.result);
  document.body.classList.toggle("disconnected", !isConnected);
  document.body.classList.toggle("stale", !isConnected || snapshot?.connection !== "open");
}

function showSnapshot(snapshot) {
  document.title = `${snapshot.result ? `${snapshot.result.status}: ` : ""}${snapshot.run} · griplab live`;
  $("run").textContent = snapshot.run;
  $("result").hidden = !snapshot.result?.message;
  $("result-message").textContent = snapshot.result?.message ?? "";
  showPicture(snapshot);
  showProgress(snapshot.progress);
  showSuccesses(snapshot.successes);
  showTemperatures(snapshot.temperatures);
  showMessages(snapshot.messages);
}

async function sendRequest(path, method = "GET") {
  const response = await fetch(path, { method, signal: AbortSignal.timeout(REQUEST_TIMEOUT_MS) });
  if (!response.ok) throw new Error(`${path}: status ${response.status}`);
  return response;
}

async function pollState() {
  while (!latestSnapshot?.result) {
    // A broken tunnel and a killed process are indistinguishable, so the page retries and reports neither.
    const snapshot = await sendRequest("state?wait").then((response) => response.json()).catch(() => null);
    isConnected = snapshot !== null;
    latestSnapshot = snapshot ?? latestSnapshot;
    if (snapshot?.stopping) stopState = "accepted";
    showState();
    if (snapshot) showSnapshot(snapshot);
    else await new Promise((resolve) => setTimeout(resolve, RETRY_DELAY_MS));
  }
}

$("stop").addEventListener("click", async () => {
  if (stopState !== "accepted") stopState = "sending";
  showState();
  const state = await sendRequest("stop", "POST").then(() => "accepted", () => "failed");
  if (stopState !== "accepted") stopState = state;
  showState();
});
pollState();
