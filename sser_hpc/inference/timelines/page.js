"use strict";
// The script of page.html. Names reach the page only through `textContent`, `append` and `fillText`, never as markup.

// Okabe and Ito's colour-blind-safe palette, then part of Paul Tol's. Every output also has its own labelled row.
const PALETTE = ["#d55e00", "#0072b2", "#009e73", "#e69f00", "#cc79a7", "#56b4e9", "#332288", "#b8a800", "#882255"];
const NEUTRAL_COLOR = "#6b7480";
const COLOR_INDEX_BY_CLASS = new Map([
  ["anger", 0], ["sadness", 1], ["disgust", 2], ["happiness", 3], ["fear", 4], ["calm", 5], ["boredom", 6],
  ["surprise", 7],
]);
const TEXT_COLOR = "#1c2229";
const MUTED_COLOR = "#505a66";
const GRID_COLOR = "#dde2e7";
const NON_SPEECH_COLOR = "#c3c9d0";
// Sizes in CSS pixels.
const LABEL_WIDTH = 104;
const AXIS_HEIGHT = 24;
const OVERVIEW_HEIGHT = 34;
const WAVEFORM_HEIGHT = 104;
const CLASS_ROW_HEIGHT = 20;
const DIMENSION_ROW_HEIGHT = 56;
const CHANNEL_GAP = 10;
const MIN_TICK_SPACING = 80;
const MIN_DRAG_DISTANCE = 4;

const TICK_SECONDS = [0.5, 1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 14400];
const MIN_VIEW_SECONDS = 2;
const INITIAL_VIEW_SECONDS = 60;
const SEEK_SECONDS = 5;
const TIME_TOLERANCE_SECONDS = 0.01;
const ROWS_PER_PAGE = 100;

const getElement = id => document.getElementById(id);
const data = JSON.parse(getElement("data").textContent);
const audio = document.querySelector("audio");
const overview = getElement("overview");
const detail = getElement("detail");
const colors = assignColors(data.names);
const rowHeight = data.hasClasses ? CLASS_ROW_HEIGHT : DIMENSION_ROW_HEIGHT;
const channelHeight = WAVEFORM_HEIGHT + data.names.length * rowHeight + CHANNEL_GAP;

let recording = null;
let view = {start: 0, seconds: 1};
let currentSegment = null;
let isPlayingSegment = false; // whether playback pauses at the end of `currentSegment`
let previousTime = 0; // the playback position at the previous frame
let listedSegments = [];
let pageIndex = 0;
let isDrawScheduled = false;

function assignColors(names) {
  const unusedColors = PALETTE.filter((_, index) => !names.some(name => COLOR_INDEX_BY_CLASS.get(name) === index));
  return names.map((name, index) => {
    if (name === "neutral") return NEUTRAL_COLOR;
    return PALETTE[COLOR_INDEX_BY_CLASS.get(name)] ?? unusedColors.shift() ?? PALETTE[index % PALETTE.length];
  });
}

const clamp = (value, min, max) => Math.min(Math.max(value, min), max);
const sumSeconds = segments => segments.reduce((total, segment) => total + segment.end - segment.start, 0);
const getSegmentColor = segment => (data.hasClasses ? colors[segment.classIndex] : MUTED_COLOR);

function formatTime(seconds, decimals = 0) {
  const rounded = Number(seconds.toFixed(decimals));
  const secondsText = (rounded % 60).toFixed(decimals).padStart(decimals ? 3 + decimals : 2, "0");
  const minutes = Math.floor(rounded / 60);
  if (minutes < 60) return `${minutes}:${secondsText}`;
  return `${Math.floor(minutes / 60)}:${String(minutes % 60).padStart(2, "0")}:${secondsText}`;
}

function createElement(tag, className, ...children) {
  const element = document.createElement(tag);
  element.className = className;
  element.append(...children);
  return element;
}

function createLegendLabel(index) {
  const swatch = createElement("span", "swatch");
  swatch.style.background = colors[index];
  return [swatch, createElement("bdi", "", data.names[index])];
}

// Loading a recording

function decodeBase64(text) {
  const binary = atob(text);
  const bytes = new Uint8Array(binary.length);
  for (let index = 0; index < binary.length; index++) bytes[index] = binary.charCodeAt(index);
  return bytes;
}

function parseRecording(stored) {
  const segments = stored.segments.map(
    ([start, end, lane, classIndex, outputs]) => ({start, end, lane, classIndex, outputs}));
  const ranges = data.names.map((_, index) => segments.reduce(
    ([min, max], {outputs}) => [Math.min(min, outputs[index]), Math.max(max, outputs[index])], [Infinity, -Infinity]));
  const envelopes = stored.envelopes.map(decodeBase64);
  // The 99.9th percentile, so that one click does not set the scale.
  const peakLevels = envelopes.map(levels => levels.slice().sort()[Math.floor(0.999 * (levels.length - 1))]);
  return {...stored, segments, ranges, envelopes, peakLevel: Math.max(...peakLevels)};
}

function showError(text) {
  getElement("error").textContent = text;
  getElement("error").hidden = !text;
}

function loadRecording(index) {
  audio.pause();
  recording = parseRecording(data.recordings[index]);
  getElement("name").textContent = recording.name;
  getElement("timeline").hidden = !recording.envelopes.length;
  getElement("summary").textContent = "";
  showError(recording.reason ? `No segments: ${recording.reason}` : "");
  if (!recording.envelopes.length) return;

  const chunks = [...document.querySelectorAll(`script[data-recording="${index}"]`)];
  URL.revokeObjectURL(audio.src);
  audio.src = URL.createObjectURL(new Blob(chunks.map(chunk => decodeBase64(chunk.textContent)), {type: "audio/webm"}));
  const segmentCount = recording.segments.length;
  getElement("summary").textContent = `${formatTime(recording.duration)} long, with ` +
    `${formatTime(sumSeconds(recording.segments))} in ${segmentCount.toLocaleString("en")} speech ` +
    `${segmentCount === 1 ? "segment" : "segments"}${recording.channels.length > 1 ? " over all channels" : ""}. ` +
    `Method: ${data.method}.` +
    (data.hasClasses && segmentCount ? " Percentages are of that time, and bars show probabilities." : "");
  detail.setAttribute("aria-valuemax", recording.duration);
  currentSegment = null;
  isPlayingSegment = false;
  renderLegend();
  applyFilter();
  renderCurrentSegment();
  setView(0, INITIAL_VIEW_SECONDS);
}

// The legend and the table

function renderLegend() {
  const speechSeconds = sumSeconds(recording.segments);
  getElement("legend").replaceChildren(...data.names.map((_, index) => {
    const classSeconds = sumSeconds(recording.segments.filter(segment => segment.classIndex === index));
    const total = recording.segments.reduce((sum, {start, end, outputs}) => sum + (end - start) * outputs[index], 0);
    const text = data.hasClasses
      ? `${Math.round(100 * classSeconds / speechSeconds)}%` : `mean ${(total / speechSeconds).toFixed(2)}`;
    return createElement("li", "", ...createLegendLabel(index), createElement("small", "", speechSeconds ? text : ""));
  }));
}

function createRow(segment) {
  const button = createElement("button", "", "Play");
  button.setAttribute("aria-label", `Play the segment at ${formatTime(segment.start, 1)}`);
  button.onclick = () => playSegment(segment);
  const cells = [createElement("td", "text", button)];
  cells.push(...[segment.start, segment.end].map(time => createElement("td", "", formatTime(time, 2))));
  if (recording.channels[0] !== null) cells.push(createElement("td", "", recording.channels[segment.lane]));
  if (data.hasClasses) cells.push(createElement("td", "text", ...createLegendLabel(segment.classIndex)));
  cells.push(...segment.outputs.map(output => createElement("td", "", output.toFixed(2))));
  return createElement("tr", "", ...cells);
}

function renderTable(newPageIndex) {
  pageIndex = newPageIndex;
  const headers = [createElement("th", ""), createElement("th", "", "Start"), createElement("th", "", "End")];
  if (recording.channels[0] !== null) headers.push(createElement("th", "", "Channel"));
  if (data.hasClasses) headers.push(createElement("th", "text", "Predicted"));
  headers.push(...data.names.map(name => createElement("th", "", name)));
  document.querySelector("thead").replaceChildren(createElement("tr", "", ...headers));

  const firstIndex = pageIndex * ROWS_PER_PAGE;
  const segments = listedSegments.slice(firstIndex, firstIndex + ROWS_PER_PAGE);
  const endIndex = firstIndex + segments.length;
  document.querySelector("tbody").replaceChildren(...segments.map(createRow));
  document.querySelector(".scrollable").scrollTop = 0;
  getElement("row-range").textContent = endIndex ? `${firstIndex + 1}–${endIndex} of ${listedSegments.length}` : "none";
  getElement("previous-page").disabled = pageIndex === 0;
  getElement("next-page").disabled = endIndex === listedSegments.length;
}

function applyFilter() {
  const classIndex = getElement("filter").selectedIndex - 1;
  listedSegments = recording.segments.filter(segment => classIndex < 0 || segment.classIndex === classIndex);
  renderTable(0);
}

function highlightCurrentRow() {
  document.querySelector("tr[aria-current]")?.removeAttribute("aria-current");
  const index = listedSegments.indexOf(currentSegment);
  if (index < 0) return;
  if (Math.floor(index / ROWS_PER_PAGE) !== pageIndex) renderTable(Math.floor(index / ROWS_PER_PAGE));
  const row = document.querySelector("tbody").rows[index % ROWS_PER_PAGE];
  row.setAttribute("aria-current", "true");
  const container = document.querySelector(".scrollable");
  const maxScrollTop = row.offsetTop - row.offsetHeight; // below the sticky header
  const minScrollTop = row.offsetTop + row.offsetHeight - container.clientHeight;
  container.scrollTop = clamp(container.scrollTop, minScrollTop, maxScrollTop);
}

function describeSegment({start, end, lane, classIndex, outputs}) {
  const indices = data.hasClasses ? [classIndex] : [...outputs.keys()];
  const channel = recording.channels[lane] === null ? "" : `, channel ${recording.channels[lane]}`;
  const values = indices.map(index => `${data.names[index]} ${outputs[index].toFixed(2)}`).join(", ");
  return `${formatTime(start, 1)}–${formatTime(end, 1)}${channel}: ${values}`;
}

function renderCurrentSegment() {
  getElement("current").textContent = currentSegment ? describeSegment(currentSegment) : "";
  highlightCurrentRow();
}

// Drawing

const getPlotWidth = () => Math.max(detail.clientWidth - LABEL_WIDTH, 1);
const convertTimeToX = time => LABEL_WIDTH + (time - view.start) / view.seconds * getPlotWidth();
const getPlotFraction = event => clamp((event.offsetX - LABEL_WIDTH) / getPlotWidth(), 0, 1);
const getEventTime = event => view.start + getPlotFraction(event) * view.seconds;

function resetCanvas(canvas, height) {
  canvas.style.height = `${height}px`;
  canvas.width = Math.round(canvas.clientWidth * devicePixelRatio);
  canvas.height = Math.round(height * devicePixelRatio);
  const context = canvas.getContext("2d");
  context.scale(devicePixelRatio, devicePixelRatio);
  context.font = "12.5px system-ui, sans-serif";
  context.textBaseline = "middle";
  return context;
}

function fillRectangle(context, color, x, y, width, height, opacity = 1) {
  context.globalAlpha = opacity;
  context.fillStyle = color;
  context.fillRect(x, y, width, height);
  context.globalAlpha = 1;
}

function drawRowLabel(context, text, y, color = TEXT_COLOR) {
  let characters = [...text].slice(0, 40);
  while (context.measureText(characters.join("")).width > LABEL_WIDTH - 10) {
    characters = [...characters.slice(0, -2), "…"];
  }
  context.fillStyle = color;
  context.textAlign = "right";
  context.fillText(characters.join(""), LABEL_WIDTH - 8, y);
}

function drawOverview() {
  const context = resetCanvas(overview, OVERVIEW_HEIGHT);
  const scale = getPlotWidth() / recording.duration;
  const laneHeight = (OVERVIEW_HEIGHT - 10) / recording.channels.length;
  drawRowLabel(context, "Overview", OVERVIEW_HEIGHT / 2, MUTED_COLOR);
  fillRectangle(context, "#f1f3f5", LABEL_WIDTH, 5, getPlotWidth(), OVERVIEW_HEIGHT - 10);
  for (const segment of recording.segments) {
    const x = LABEL_WIDTH + segment.start * scale;
    const width = Math.max((segment.end - segment.start) * scale, 1);
    fillRectangle(context, getSegmentColor(segment), x, 5 + segment.lane * laneHeight, width, laneHeight);
  }
  context.lineWidth = 2;
  context.strokeStyle = TEXT_COLOR;
  context.strokeRect(LABEL_WIDTH + view.start * scale + 1, 1, Math.max(view.seconds * scale - 2, 2), OVERVIEW_HEIGHT - 2);
}

function drawAxis(context, height) {
  const minStep = MIN_TICK_SPACING * view.seconds / getPlotWidth();
  const step = TICK_SECONDS.find(seconds => seconds >= minStep) ?? TICK_SECONDS.at(-1);
  context.textAlign = "left";
  for (let time = Math.ceil(view.start / step) * step; time < view.start + view.seconds; time += step) {
    const x = Math.round(convertTimeToX(time));
    const text = formatTime(time, step < 1 ? 1 : 0);
    fillRectangle(context, GRID_COLOR, x, 6, 1, height - 6 - CHANNEL_GAP);
    context.fillStyle = MUTED_COLOR;
    if (x + 4 + context.measureText(text).width < detail.clientWidth) context.fillText(text, x + 4, AXIS_HEIGHT / 2 + 2);
  }
}

function getSegmentBounds(segment) {
  const left = Math.max(convertTimeToX(segment.start), LABEL_WIDTH);
  return [left, Math.max(convertTimeToX(segment.end) - left, 1)];
}

function drawWaveform(context, lane, segments, top) {
  const levels = recording.envelopes[lane];
  const plotWidth = getPlotWidth();
  const columnColors = new Array(plotWidth).fill(NON_SPEECH_COLOR);
  const maxHeight = WAVEFORM_HEIGHT - 24;
  context.textAlign = "left";
  for (const segment of segments) {
    const [left, width] = getSegmentBounds(segment);
    const color = getSegmentColor(segment);
    columnColors.fill(color, Math.floor(left - LABEL_WIDTH), Math.ceil(left + width - LABEL_WIDTH));
    fillRectangle(context, color, left, top, width, WAVEFORM_HEIGHT, segment === currentSegment ? 0.3 : 0.1);
    const name = data.names[segment.classIndex];
    context.fillStyle = TEXT_COLOR;
    if (name && width > 20 && context.measureText(name).width < width - 4) context.fillText(name, left + 3, top + 10);
  }
  const binsPerColumn = view.seconds * data.envelopeRate / plotWidth;
  for (let column = 0; column < plotWidth; column++) {
    const firstBin = view.start * data.envelopeRate + column * binsPerColumn;
    const endBin = Math.min(firstBin + binsPerColumn, levels.length);
    let level = 0;
    for (let bin = Math.floor(firstBin); bin < endBin; bin++) level = Math.max(level, levels[bin]);
    // The square root of the amplitude, so that quiet speech is visible beside loud speech.
    const amplitude = level && 10 ** ((level - recording.peakLevel) * data.envelopeStepDb / 40);
    const height = clamp(amplitude * maxHeight, 1, maxHeight);
    fillRectangle(context, columnColors[column], LABEL_WIDTH + column, top + 20 + (maxHeight - height) / 2, 1, height);
  }
  const channel = recording.channels[lane];
  drawRowLabel(context, channel === null ? "Waveform" : `Channel ${channel}`, top + 20 + maxHeight / 2, MUTED_COLOR);
}

function drawOutputRow(context, index, segments, top) {
  const [min, max] = recording.ranges[index];
  drawRowLabel(context, data.names[index], top + rowHeight / 2);
  fillRectangle(context, GRID_COLOR, LABEL_WIDTH, top + rowHeight - 1, getPlotWidth(), 1);
  if (!data.hasClasses && min <= max) {
    drawRowLabel(context, max.toFixed(2), top + 10, MUTED_COLOR);
    drawRowLabel(context, min.toFixed(2), top + rowHeight - 9, MUTED_COLOR);
  }
  for (const segment of segments) {
    const [left, width] = getSegmentBounds(segment);
    const output = segment.outputs[index];
    if (data.hasClasses) {
      const height = output * (rowHeight - 3);
      const opacity = segment.classIndex === index ? 1 : 0.45;
      fillRectangle(context, colors[index], left, top + rowHeight - 1 - height, width, height, opacity);
    } else {
      const fraction = max > min ? (output - min) / (max - min) : 0.5;
      fillRectangle(context, colors[index], left, top + 8 + (1 - fraction) * (rowHeight - 20), width, 4);
    }
  }
}

function drawDetail() {
  const height = AXIS_HEIGHT + recording.channels.length * channelHeight;
  const context = resetCanvas(detail, height);
  const visibleSegments = recording.segments.filter(({start, end}) => end > view.start && start < view.start + view.seconds);
  drawAxis(context, height);
  for (const lane of recording.channels.keys()) {
    const top = AXIS_HEIGHT + lane * channelHeight;
    const segments = visibleSegments.filter(segment => segment.lane === lane);
    drawWaveform(context, lane, segments, top);
    for (const index of data.names.keys()) {
      drawOutputRow(context, index, segments, top + WAVEFORM_HEIGHT + index * rowHeight);
    }
  }
  const cursorX = convertTimeToX(audio.currentTime);
  if (cursorX >= LABEL_WIDTH) fillRectangle(context, TEXT_COLOR, cursorX - 1, 4, 2, height - 4 - CHANNEL_GAP);
}

function drawFrame() {
  isDrawScheduled = false;
  if (!recording.envelopes.length) return;
  drawOverview();
  drawDetail();
  const position = formatTime(audio.currentTime, 1);
  getElement("position").textContent = `${position} / ${formatTime(recording.duration, 1)}`;
  getElement("play").textContent = audio.paused ? "Play" : "Pause";
  detail.setAttribute("aria-valuenow", audio.currentTime.toFixed(1));
  detail.setAttribute("aria-valuetext", currentSegment ? describeSegment(currentSegment) : position);
  if (!audio.paused) followPlayback();
}

function scheduleDraw() {
  if (!isDrawScheduled) requestAnimationFrame(drawFrame);
  isDrawScheduled = true;
}

// Navigation and playback

function setView(start, seconds) {
  const viewSeconds = clamp(seconds, MIN_VIEW_SECONDS, recording.duration);
  view = {start: clamp(start, 0, recording.duration - viewSeconds), seconds: viewSeconds};
  scheduleDraw();
}

const isTimeVisible = time => view.start <= time && time <= view.start + view.seconds;

// Multiply the visible duration by `factor`. `anchorTime` keeps its position on the screen.
function zoomView(factor, anchorTime = isTimeVisible(audio.currentTime) ? audio.currentTime : view.start + view.seconds / 2) {
  const seconds = clamp(view.seconds * factor, MIN_VIEW_SECONDS, recording.duration);
  setView(anchorTime - (anchorTime - view.start) * seconds / view.seconds, seconds);
}

const containsTime = (segment, time) => segment.start - TIME_TOLERANCE_SECONDS <= time && time < segment.end;

function findSegment(time, lane = null) {
  return recording.segments.find(segment => containsTime(segment, time) && (lane ?? segment.lane) === segment.lane);
}

function findEventSegment(event) {
  const lane = clamp(Math.floor((event.offsetY - AXIS_HEIGHT) / channelHeight), 0, recording.channels.length - 1);
  return findSegment(getEventTime(event), lane);
}

function selectSegment(segment) {
  if (segment === currentSegment) return;
  currentSegment = segment;
  renderCurrentSegment();
}

function followPlayback() {
  if (isPlayingSegment && audio.currentTime >= currentSegment.end) audio.pause();
  if (!isPlayingSegment && !(currentSegment && containsTime(currentSegment, audio.currentTime))) {
    selectSegment(findSegment(audio.currentTime));
  }
  // Scroll only when the cursor leaves the view, so that another part can be inspected during playback.
  if (isTimeVisible(previousTime) && !isTimeVisible(audio.currentTime)) setView(audio.currentTime, view.seconds);
  previousTime = audio.currentTime;
  scheduleDraw();
}

function seekTo(time, segment = findSegment(time)) {
  const position = clamp(time, 0, recording.duration);
  isPlayingSegment = false;
  audio.currentTime = position;
  previousTime = position;
  selectSegment(segment);
  setView(isTimeVisible(position) ? view.start : position - view.seconds / 4, view.seconds);
}

function startPlayback() {
  // A pause or a new source rejects the promise. The `error` event reports a real failure.
  audio.play().catch(() => {});
}

function togglePlayback() {
  isPlayingSegment = false;
  if (audio.paused) startPlayback();
  else audio.pause();
}

function playSegment(segment) {
  if (!segment) return;
  seekTo(segment.start, segment);
  isPlayingSegment = true;
  startPlayback();
}

// Play the listed segment after (`direction` 1) or before (-1) the current one, or else the playback position.
function playAdjacentSegment(direction) {
  const index = listedSegments.indexOf(currentSegment);
  if (index >= 0) playSegment(listedSegments[index + direction]);
  else if (direction > 0) playSegment(listedSegments.find(segment => segment.start >= audio.currentTime));
  else playSegment(listedSegments.findLast(segment => segment.start < audio.currentTime));
}

// Events

const ACTION_BY_KEY = new Map([
  [" ", togglePlayback],
  ["arrowleft", () => seekTo(audio.currentTime - SEEK_SECONDS)],
  ["arrowright", () => seekTo(audio.currentTime + SEEK_SECONDS)],
  ["p", () => playAdjacentSegment(-1)],
  ["n", () => playAdjacentSegment(1)],
  ["+", () => zoomView(0.5)],
  ["=", () => zoomView(0.5)],
  ["-", () => zoomView(2)],
  ["0", () => setView(0, recording.duration)],
]);
const KEY_BY_BUTTON_ID = {
  "play": " ", "previous-segment": "p", "next-segment": "n", "zoom-in": "+", "zoom-out": "-", "show-all": "0",
};
for (const [id, key] of Object.entries(KEY_BY_BUTTON_ID)) getElement(id).onclick = ACTION_BY_KEY.get(key);
getElement("previous-page").onclick = () => renderTable(pageIndex - 1);
getElement("next-page").onclick = () => renderTable(pageIndex + 1);
getElement("filter").onchange = applyFilter;
getElement("recording").onchange = event => loadRecording(event.target.selectedIndex);

document.onkeydown = event => {
  const action = ACTION_BY_KEY.get(event.key.toLowerCase());
  const isForControl = event.target.matches("select") || (event.key === " " && event.target.matches("button"));
  if (!action || isForControl || event.ctrlKey || event.metaKey || event.altKey || !recording.envelopes.length) return;
  event.preventDefault();
  action();
};

let drag = null;
detail.onpointerdown = event => {
  detail.setPointerCapture(event.pointerId);
  drag = {x: event.clientX, viewStart: view.start, hasMoved: false};
};
detail.onpointermove = event => {
  if (!drag) {
    const segment = findEventSegment(event);
    detail.title = segment ? describeSegment(segment) : "";
    return;
  }
  drag.hasMoved ||= Math.abs(event.clientX - drag.x) >= MIN_DRAG_DISTANCE;
  if (drag.hasMoved) setView(drag.viewStart - (event.clientX - drag.x) / getPlotWidth() * view.seconds, view.seconds);
};
detail.onpointerup = event => {
  if (drag && !drag.hasMoved) seekTo(getEventTime(event), findEventSegment(event));
  drag = null;
};
detail.onpointercancel = () => { drag = null; };
detail.ondblclick = event => playSegment(findEventSegment(event));
detail.addEventListener("wheel", event => {
  const deltaX = event.shiftKey ? event.deltaX || event.deltaY : event.deltaX;
  if (event.ctrlKey || event.metaKey) zoomView(Math.exp(clamp(event.deltaY, -30, 30) / 100), getEventTime(event));
  else if (event.shiftKey || Math.abs(deltaX) > Math.abs(event.deltaY)) {
    setView(view.start + deltaX / getPlotWidth() * view.seconds, view.seconds);
  } else return;
  event.preventDefault();
}, {passive: false});

function seekInOverview(event) {
  const time = getPlotFraction(event) * recording.duration;
  setView(time - view.seconds / 2, view.seconds);
  seekTo(time);
}
overview.onpointerdown = event => {
  overview.setPointerCapture(event.pointerId);
  seekInOverview(event);
};
overview.onpointermove = event => {
  if (overview.hasPointerCapture(event.pointerId)) seekInOverview(event);
};

audio.onplay = scheduleDraw;
audio.onpause = scheduleDraw;
audio.ontimeupdate = () => {
  if (!audio.paused) followPlayback(); // a background tab gets no animation frames
};
audio.onerror = () => showError("This browser cannot play Opus audio in WebM.");
window.onresize = scheduleDraw;

getElement("filter").append(...["all classes", ...data.names].map(name => new Option(name)));
getElement("filter-label").hidden = !data.hasClasses;
getElement("recording").append(...data.recordings.map(({name}) => new Option(name)));
getElement("recording-label").hidden = data.recordings.length === 1;
getElement("recording").selectedIndex = Math.max(data.recordings.findIndex(({reason}) => !reason), 0);
loadRecording(getElement("recording").selectedIndex);
